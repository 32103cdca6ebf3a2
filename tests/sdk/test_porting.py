"""What a script from vLLM or TensorRT-LLM meets first."""

import inspect
import re
import warnings
from dataclasses import fields, replace

import pytest
from grpc import StatusCode

import tailrace
from tailrace import LLM, EngineDeadError, KvCacheConfig, LoraConfig, RequestError, SamplingParams, _params
from tailrace._request_parts import arguments
from tailrace_rpc.auth.keys import load_key, write_key
from tailrace_rpc.control import methods
from tests.helpers import scripted_llm
from tests.serving import scripted_flags, serving

pytestmark = pytest.mark.warm_start

TALK = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: LLM("m", max_batch_sise=1), "'max_batch_sise' (did you mean 'max_batch_size'?)"),
        (lambda: LLM("m", max_model_len=1), "'max_model_len' (use max_seq_len)"),
        (lambda: LLM("m", max_model_length=1), "if you meant 'max_model_len': use max_seq_len"),
        (lambda: LLM("m", gpu_memory_utilization=1), "KvCacheConfig(free_gpu_memory_fraction="),
        (lambda: LLM("m", max_num_seqs=1), "use max_batch_size"),
        (lambda: LLM("m", max_num_batched_tokens=1), "use max_num_tokens"),
        (lambda: LLM("m", enable_prefix_caching=True), "KvCacheConfig(enable_block_reuse="),
        (lambda: LLM("m", block_size=16), "KvCacheConfig(tokens_per_block="),
        (lambda: LLM("m", max_num_seqs=1, max_model_len=1), "max_batch_size), and an unexpected keyword argument"),
        (lambda: LLM("m", kv_cache_config={"block_size": 16}), "use tokens_per_block"),
        (lambda: LLM("m", lora_config={"max_lora": 1}), "did you mean 'max_loras'?"),
        (lambda: LLM.connect("127.0.0.1:1", reconect=True), "did you mean 'reconnect'?"),
        (lambda: KvCacheConfig(max_token=1), "did you mean 'max_tokens'?"),
        (lambda: LoraConfig(lora_dirs=[]), "did you mean 'lora_dir'?"),
        (lambda: SamplingParams(temprature=1), "did you mean 'temperature'?"),
        (lambda: SamplingParams(max_new_tokens=1), "use max_tokens"),
        (lambda: SamplingParams(spaces_between_special_tokens=False), "(leave it out; "),
        (lambda: LLM("m", download_dir="d"), "HF_HUB_CACHE"),
        (lambda: replace(SamplingParams(), topk=1), "did you mean 'top_k'?"),
    ],
)
def test_an_unknown_option_gets_advice(call, advice):
    with pytest.raises(TypeError, match=re.escape(advice)) as caught:
        call()
    assert "got an unexpected keyword argument" in str(caught.value) and caught.value.__context__ is None


def test_an_unknown_argument_of_a_request_gets_advice(echo):
    for method in (echo.generate, echo.generate_async, echo.generate_iter):
        with pytest.raises(TypeError, match=rf"LLM.{method.__name__}\(\) .* 'prompts' \(use inputs\)"):
            method(prompts=["a"])
        with pytest.raises(TypeError, match="did you mean 'sampling_params'"):
            method(["a"], sampling_param=None)
    for method in (echo.chat, echo.chat_async):
        with pytest.raises(TypeError, match="chat_template_kwargs"):
            method(TALK, continue_final_message=True)


def test_other_type_errors_and_signatures_are_as_they_were():
    with pytest.raises(TypeError, match=r"unexpected keyword argument 'xyzzy'$"):
        SamplingParams(xyzzy=1)
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'model'"):
        LLM()
    assert list(inspect.signature(SamplingParams).parameters) == [field.name for field in fields(SamplingParams)]
    assert list(inspect.signature(LLM.connect).parameters)[:2] == ["address", "key_file"]
    assert next(iter(inspect.signature(LLM).parameters)) == "model"


def test_no_advice_is_for_a_name_that_is_taken():
    for advice, function in [
        (arguments.FOR_LLM, LLM),
        (arguments.FOR_CONNECT, LLM.connect),
        (arguments.FOR_KV_CACHE, KvCacheConfig),
        (arguments.FOR_LORA, LoraConfig),
        (arguments.FOR_SAMPLING, SamplingParams),
        (arguments.FOR_GENERATE, LLM.generate),
        (arguments.FOR_CHAT, LLM.chat),
    ]:
        assert not set(advice) & set(inspect.signature(function).parameters)


def test_values_that_mean_off_are_taken_and_others_are_refused_by_name():
    with scripted_llm(max_beam_width=4, pipeline_parallel_size=1) as llm:
        assert llm.generate([5]).finished
    for name, too_many in (("max_beam_width", 65), ("pipeline_parallel_size", 2)):
        for value in (0, too_many):
            with pytest.raises(ValueError, match=f"{name}={value} is not supported"):
                LLM("m", **{name: value})


def test_a_top_k_of_minus_one_samples_as_zero_does(tiny_llama):
    def over_stubs(top_k):
        params = {"top_k": top_k, "seed": 1, "max_tokens": 12, "ignore_eos": True}
        request = methods.GENERATE.request(prompt_token_ids={"ids": [5]}, sampling_params=params)
        return [token for each in llm._channel.stream(methods.GENERATE, request) for token in each.delta.token_ids]

    def over_sdk(top_k):
        return (
            llm.generate([5], SamplingParams(top_k=top_k, seed=1, max_tokens=12, ignore_eos=True)).outputs[0].token_ids
        )

    with LLM(tiny_llama, skip_tokenizer_init=True) as llm:
        assert over_sdk(-1) == over_sdk(0) == over_stubs(-1) == over_stubs(0) != over_sdk(None)
        for run in (over_sdk, over_stubs):
            with pytest.raises(RequestError, match="top_k must be at least -1 and finite, not -2"):
                run(-2)


def test_llmapi_has_the_same_objects():
    from tailrace.llmapi import LLM as imported

    assert imported is LLM and {"SamplingParams", "KvCacheConfig", "RequestOutput"} < set(tailrace.llmapi.__all__)
    assert all(getattr(tailrace.llmapi, name) is getattr(tailrace, name) for name in tailrace.llmapi.__all__)


@pytest.mark.parametrize("greedy", [{}, {"temperature": 0}, {"temperature": 1, "top_k": 1}])
def test_several_greedy_outputs_warn_once_at_the_callers_line(echo, monkeypatch, greedy):
    monkeypatch.setattr(_params, "_has_warned_of_greedy_n", False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        echo.generate([5], SamplingParams(n=2, temperature=1, max_tokens=1))
        echo.generate([5], SamplingParams(max_tokens=1, **greedy))
        assert not caught
        for _ in range(2):
            assert len(echo.generate([5], SamplingParams(n=2, max_tokens=1, **greedy)).outputs) == 2
    assert [(each.filename, "n=2 with greedy" in str(each.message)) for each in caught] == [(__file__, True)]


@pytest.mark.parametrize("transport", ["zmq", "grpc"])
def test_reset_prefix_cache(transport, tmp_path):
    def cached():
        return llm.generate(list(range(5, 75)), SamplingParams(max_tokens=1)).cached_tokens

    flags = [*scripted_flags(), "--engine", "tests.engines:CachingEngine", "--kv-cache-max-tokens", 1024]
    with serving(*flags) as server, LLM.connect(server.address, transport=transport) as llm:
        write_key(load_key().derive(["generate"]), tmp_path / "key")
        assert cached() == 0
        with (
            LLM.connect(server.address, key_file=tmp_path / "key") as guest,
            pytest.raises(RequestError, match="needs the admin scope") as caught,
        ):
            guest.reset_prefix_cache()
        assert caught.value.code == StatusCode.PERMISSION_DENIED and cached() == 64
        assert llm.reset_prefix_cache() is True and cached() == 0
        server.process.kill()
        with pytest.raises(EngineDeadError):
            llm.reset_prefix_cache()
