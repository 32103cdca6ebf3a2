"""Two hosts: network namespaces that the test makes, joined by a veth pair. The scenarios run inside the first."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from tailrace import LLM, DisaggregatedParams, EngineDeadError, RequestError, SamplingParams
from tests.helpers import BACKENDS, is_gone, script, second_half, wait_until
from tests.serving import need_tool, serving

HERE, THERE = "10.77.0.1", "10.77.0.2"
PARAMS = SamplingParams(max_tokens=8, ignore_eos=True)


def run(command, prefix=()):
    subprocess.run([*prefix, *command.split()], check=True)


@contextlib.contextmanager
def other_host():
    """Yields the prefix of a command that runs there."""
    holder = ["unshare", "--net", "--mount", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        there = ["nsenter", f"--target={process.pid}", "--net", "--mount", "--wd"]
        run(f"ip link add near type veth peer name far netns {process.pid}")
        for prefix, device, address in (((), "near", HERE), (there, "far", THERE)):
            run("mount -t sysfs none /sys", prefix)  # UCX finds its devices there.
            for command in (f"address add {address}/24 dev {device}", f"link set {device} up", "link set lo up"):
                run(f"ip {command}", prefix)
        yield there


def split_with_a_cut(model, backend):
    flags = ["--model", model, "--skip-tokenizer-init", "--trusted-network", "--transfer-backend", backend]
    os.environ["UCX_TLS"] = "tcp"  # Otherwise it sees that the hosts share their memory.
    flags += ["--transfer-timeout", 5, "--transfer-host"]
    with (
        other_host() as there,
        serving(*flags, THERE, listen="0.0.0.0:7001", prefix=there, ready=False),
        serving(*flags, HERE, listen=f"{HERE}:7002"),
        LLM.connect(f"{THERE}:7001", wait=120) as context,
        LLM.connect(f"{HERE}:7002") as generation,
    ):

        def begin(token):
            prompt = [token, *range(3, 150)]
            expected = context.generate(prompt, PARAMS).outputs[0].token_ids
            first = context.generate(prompt, PARAMS, disaggregated_params=DisaggregatedParams("context_only"))
            return generation.generate_async(prompt, PARAMS, disaggregated_params=second_half(first)), expected

        def received():
            return psutil.net_io_counters(pernic=True)["near"].bytes_recv

        assert context.info.transport == "grpc"
        output, expected = begin(5)
        assert output.result().outputs[0].token_ids == expected

        run("tc qdisc add dev far root tbf rate 2mbit burst 16kb latency 100ms", there)  # The blocks are 1.2 MB.
        before, (output, _) = received(), begin(6)
        wait_until(lambda: received() > before + 200_000)
        run("ip link set far down", there)
        assert generation.generate([5, 6], PARAMS).finished and not output.finished
        with pytest.raises(RequestError, match=f"the link to {THERE}:7001 broke during the transfer"):
            output.result(30)

        run("tc qdisc del dev far root", there)
        run("ip link set far up", there)
        output, expected = begin(7)
        assert output.result().outputs[0].token_ids == expected

        if backend != "torch":  # An update makes this process import torch, which is too slow to do twice.
            return
        # With the last norm at zero, all logits tie. The other worker still has the old weights.
        assert context.update_weights({"model.norm.weight": np.zeros(32, "float32")}) == 1
        output, expected = begin(8)
        assert expected == [0] * 8
        with pytest.raises(RequestError, match="the context worker's model is"):
            output.result()


def ranks_with_a_cut(model, expected):
    torchrun = [str(Path(sys.executable).with_name("torchrun")), "--nnodes=2", f"--master-addr={HERE}", "--no-python"]
    flags = ["--model", model, "--skip-tokenizer-init", "--trusted-network", "--stall-timeout", "15"]
    with other_host() as there:
        follower = [*there, *torchrun, "--node-rank=1", Path(sys.executable).with_name("tailrace"), "serve", *flags]
        with (
            subprocess.Popen(follower),
            serving(*flags, prefix=[*torchrun, "--node-rank=0"]) as server,
            LLM.connect(server.address) as llm,
        ):
            assert str(llm.generate([5, 6, 7], PARAMS).outputs[0].token_ids) == expected
            run("ip link set far down", there)
            with pytest.raises(EngineDeadError):
                llm.generate([5, 6, 7], PARAMS)
            wait_until(lambda: all(map(is_gone, llm.info.pids)), 30)


def in_own_network(scenario, *arguments):
    """With a process namespace too, so that whatever the scenario starts ends with it."""
    for tool in ("ip", "tc", "nsenter"):
        need_tool(tool)
    prefix = [need_tool("unshare"), "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    if (trial := subprocess.run([*prefix, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"this host allows no namespaces: {trial.stderr.strip()}")
    source = f"from {__name__} import *\n{scenario.__name__}(*sys.argv[1:])\nprint('passed')"
    with script(source, *arguments, prefix=prefix) as process:
        assert process.stdout.readline() == "passed\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from tests.tiny_models import save_tiny_model

    return save_tiny_model("llama", tmp_path_factory.mktemp("wide"), head_dim=256)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_link_cut_mid_transfer_fails_that_request_alone(model, backend):
    in_own_network(split_with_a_cut, model, backend)


def test_ranks_on_two_hosts_serve_and_exit_when_the_link_is_cut(model):
    from tests.tiny_models import load_reference, reference_answer

    in_own_network(ranks_with_a_cut, model, reference_answer(load_reference(model), [5, 6, 7], 8)[0])
