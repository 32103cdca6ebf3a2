"""Adapters as clients see them: names, scopes, the cache, and failures."""

import json
import time
from pathlib import Path

import grpc
import pytest
from grpc import StatusCode

from tailrace import (
    LLM,
    BatchError,
    DisaggregatedParams,
    LoadError,
    LoraConfig,
    LoRARequest,
    RequestError,
    SamplingParams,
)
from tailrace._config import worker_config
from tailrace.v1 import inference_pb2, inference_pb2_grpc
from tailrace_rpc.auth.keys import load_key, write_key
from tailrace_rpc.auth.signing import make_token
from tests.adapters import load_adapted, save_adapter
from tests.helpers import scripted_llm
from tests.serving import serving, tailrace, tiny_flags
from tests.tiny_models import assert_close, reference_answer

pytestmark = pytest.mark.warm_start

PROMPT = list(range(10, 31))
PARAMS = SamplingParams(max_tokens=5, ignore_eos=True, return_generation_logits=True)


@pytest.fixture(scope="module")
def given(tiny_llama, tmp_path_factory):
    return save_adapter(tiny_llama, tmp_path_factory.mktemp("adapters") / "pirate")


@pytest.fixture(scope="module")
def server(tiny_llama, given):
    with serving(*tiny_flags(tiny_llama), "--lora-dir", given, "--lora-dir", f"alias={given}") as server:
        yield server


@pytest.fixture(params=["zmq", "grpc"])
def transport(request):
    return request.param


def check(output, model, adapter):
    tokens, _, logits = reference_answer(load_adapted(model, adapter), PROMPT, 5)
    assert output.outputs[0].token_ids == tokens
    assert_close(output.outputs[0].generation_logits, logits)


def test_a_name_used_again_for_other_weights_shares_no_prefix(server, transport, tiny_llama, tmp_path):
    with LLM.connect(server.address, transport=transport) as llm:
        assert tailrace("reset-cache", server.address).returncode == 0
        llm.get_kv_cache_events(0)
        check(llm.generate(PROMPT, PARAMS), tiny_llama, None)
        for seed in (1, 2):
            request = LoRARequest("mine", 1, save_adapter(tiny_llama, tmp_path, seed))
            for cached in (0, 20):
                check(output := llm.generate(PROMPT, PARAMS, lora_request=request), tiny_llama, tmp_path)
                assert output.cached_tokens == cached
        names = {event["data"]["adapter"] for event in llm.get_kv_cache_events() if event["data"]["type"] == "stored"}
        assert sorted(str(name).partition("@")[0] for name in names) == ["None", "mine", "mine"]


def test_other_clients_pick_by_name_and_cannot_name_a_path(server, transport, tiny_llama, given, tmp_path):
    write_key(load_key().derive(["generate"]), tmp_path / "key")
    with LLM.connect(server.address, key_file=tmp_path / "key", transport=transport) as llm:
        assert llm.info.adapters == ["alias", "pirate"]
        for request in (LoRARequest("pirate"), LoRARequest("alias", 7, given)):
            check(llm.generate(PROMPT, PARAMS, lora_request=request), tiny_llama, given)
        for request in (LoRARequest("pirate", 1, tmp_path), LoRARequest("mine", 1, given)):
            with pytest.raises(RequestError, match="admin scope") as caught:
                llm.generate(PROMPT, lora_request=request)
            assert caught.value.code == StatusCode.PERMISSION_DENIED
        with pytest.raises(RequestError, match=r"'mine' is not in the worker's lora_dir: \['alias', 'pirate'\]"):
            llm.generate(PROMPT, lora_request=LoRARequest("mine"))


def test_an_admin_token_is_not_enough_for_a_path(server, given):
    header = [("authorization", make_token(load_key(), int(time.time()) + 600))]
    request = inference_pb2.GenerateRequest(prompt_token_ids={"ids": [5]}, lora_request={"lora_name": "pirate"})
    with grpc.insecure_channel(server.address) as channel:
        generate = inference_pb2_grpc.InferenceStub(channel).Generate
        assert list(generate(request, metadata=header))[-1].delta.finish.reason
        request.lora_request.lora_name, request.lora_request.lora_path = "mine", given
        with pytest.raises(grpc.RpcError, match="signed call"):
            list(generate(request, metadata=header))


def test_a_broken_adapter_fails_its_own_rows_until_it_is_mended(server, tiny_llama, tmp_path):
    weights = Path(save_adapter(tiny_llama, tmp_path), "adapter_model.safetensors")
    weights.write_bytes((whole := weights.read_bytes())[:-9])
    broken = LoRARequest("broken", 1, tmp_path)
    with LLM.connect(server.address) as llm:
        with pytest.raises(BatchError, match=r"adapter 'broken' at .*: adapter_model.safetensors is broken") as caught:
            llm.generate([PROMPT] * 4, PARAMS, False, [broken, None, broken, LoRARequest("pirate")])
        assert list(caught.value.errors) == [0, 2]
        check(caught.value.results[1], tiny_llama, None)
        weights.write_bytes(whole)
        check(llm.generate(PROMPT, PARAMS, lora_request=broken), tiny_llama, tmp_path)
        with pytest.raises(RequestError, match="does not combine with disaggregated_params"):
            llm.generate(PROMPT, lora_request=broken, disaggregated_params=DisaggregatedParams("context_only"))


def test_the_benchmark_takes_adapters_from_its_dataset(server, tiny_llama, given, tmp_path):
    adapters = [{"lora_name": "x", "lora_int_id": 1, "lora_path": given}, {"lora_name": None, "lora_path": None}]
    rows = [{"input_ids": PROMPT, "output_tokens": 5, "lora_request": each} for each in adapters]
    (tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--connect", server.address, "--dataset", "d.jsonl", "--output-json", "out.json"]
    assert tailrace("bench", "latency", *flags, cwd=tmp_path).returncode == 0
    expected = [reference_answer(load_adapted(tiny_llama, each), PROMPT, 5)[0] for each in (given, None)]
    assert [row["output_ids"] for row in json.loads((tmp_path / "out.json").read_text())] == expected


@pytest.mark.parametrize(
    "options, cause", [({}, "this worker's engine"), ({"enable_lora": False}, "enable_lora=False")]
)
def test_a_worker_that_takes_no_adapters_says_so(options, cause):
    with scripted_llm(**options) as llm, pytest.raises(RequestError, match=f"does not combine with {cause}"):
        llm.generate([5], lora_request=LoRARequest("x", 1, "."))


def test_bad_settings(given):
    for options, cause in [
        ({"lora_config": LoraConfig(max_loras=4, max_cpu_loras=2)}, "max_cpu_loras must be at least"),
        ({"lora_config": {"lora_dir": ["/no/such/folder"]}}, "there is no folder /no/such/folder"),
        ({"lora_config": {"lora_dir": [given]}, "tensor_parallel_size": 2}, "does not combine"),
    ]:
        with pytest.raises(LoadError, match=cause):
            scripted_llm(**options)
    with pytest.raises(ValueError, match="end alike"):
        worker_config({"model": "m", "lora_config": {"lora_dir": ["a/x", "b/x"]}})
