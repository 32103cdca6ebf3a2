import contextlib
import functools
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tailrace import LLM
from tests import warm_start
from tests.helpers import ECHO, SMOL
from tests.post_processors import POST_PROCESSORS
from tests.serving import scripted_flags, serving

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if not torch.cuda.is_available():  # Triton reads this as it is imported. Its kernels then run on the CPU, in numpy.
    os.environ["TRITON_INTERPRET"] = "1"

# The files that take longest, which start first so that no core is left idle at the end.
SLOWEST = (
    *("rust", "ranks", "faults", "two_hosts", "install", "examples", "split", "feeds", "serve", "throughput"),
    *("accuracy", "lifetime", "connect", "data_plane", "commands", "jobs", "kernels", "lm_eval", "postprocess"),
    *("training_examples", "controls", "updates", "models", "compiled", "launches", "generation"),
)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """pytest's own worker processes are forks too, so that torch is imported once for all of them."""
    warm_start.enable(True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {f"test_{name}.py": place for place, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A test's own marker overrides its module's. It also holds for the fixtures that the test is the first to use."""
    nearest = next((mark.name for mark in item.iter_markers() if mark.name in ("warm_start", "cold_start")), None)
    warm_start.enable(nearest == "warm_start")


@pytest.fixture(scope="session", autouse=True)
def own_config_folder(tmp_path_factory):
    """No test reads or writes the developer's own key."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))
    os.environ.pop("TAILRACE_KEY_FILE", None)


@pytest.fixture(scope="session")
def echo_servers():
    """Each starts once. pytest would end one whenever it turned to the other."""

    @functools.cache
    def start(postprocess_workers):
        flags = ["--engine", ECHO, "--max-batch-size", 16, "--num-postprocess-workers", postprocess_workers]
        flags += [f"--post-processor={name}={reference}" for name, reference in POST_PROCESSORS.items()]
        return stack.enter_context(serving(*scripted_flags(pace=0.002, tokenizer=SMOL), *flags))

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture(scope="session", params=[0, 2], ids=["inline", "pool"])
def echo_server(request, echo_servers):
    """A worker with a real tokenizer, whose output is its prompt over and over."""
    return echo_servers(request.param)


@pytest.fixture(scope="session", params=["zmq", "grpc"])
def echo(request, echo_server):
    with LLM.connect(echo_server.address, transport=request.param) as llm:
        assert llm.info.transport == request.param
        yield llm


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.tiny_models import save_tiny_model

    return save_tiny_model("llama", tmp_path_factory.mktemp("llama"))
