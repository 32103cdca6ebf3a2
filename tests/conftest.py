import os

import pytest
from hypothesis import HealthCheck, settings

from tests.helpers import SMOL, scripted_llm

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_config_folder(tmp_path_factory):
    """No test reads or writes the developer's own key."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))
    os.environ.pop("TAILRACE_KEY_FILE", None)


@pytest.fixture(scope="session")
def echo():
    """An LLM with a real tokenizer, whose output is its prompt over and over."""
    with scripted_llm(pace=0.002, tokenizer=SMOL, max_batch_size=16) as llm:
        yield llm


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.tiny_models import save_tiny_model

    return save_tiny_model("llama", tmp_path_factory.mktemp("llama"))
