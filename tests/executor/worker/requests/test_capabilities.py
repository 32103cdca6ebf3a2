"""An engine declares what it can do, and the worker refuses other requests by name."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from grpc import StatusCode

from tailrace import (
    LLM,
    DisaggregatedParams,
    GuidedDecodingParams,
    LoadError,
    LoRARequest,
    RequestError,
    SamplingParams,
)
from tailrace_executor.engine import Capability, EngineInfo
from tailrace_executor.worker.capabilities import capabilities_of
from tailrace_rpc.sampling_options import RULES
from tests.executor.engine.model.test_models import make_engine
from tests.helpers import scripted_llm
from tests.serving import serving

pytestmark = pytest.mark.warm_start

ENGINE = "tests.engines:DeclaringEngine"
NEEDS = [
    ("temperature", 0.5, "sampling"),
    ("top_k", 5, "sampling"),
    ("top_p", 0.5, "sampling"),
    ("repetition_penalty", 1.1, "penalties"),
    ("presence_penalty", 0.1, "penalties"),
    ("frequency_penalty", -0.1, "penalties"),
    ("bad_token_ids", [9], "banned_tokens"),
    ("min_tokens", 1, "banned_tokens"),
    ("logprobs", 0, "logprobs"),
    ("prompt_logprobs", 0, "prompt_logprobs"),
    ("return_context_logits", True, "context_logits"),
    ("return_generation_logits", True, "generation_logits"),
]
# An engine gets these only if it declares them.
OPT_IN = [
    ("additional_model_outputs", ["hidden_states"], "hidden_states"),
    ("guided_decoding", GuidedDecodingParams(regex="a"), "steering"),
    ("logit_bias", {5: 1}, "steering"),
    ("embedding_bias", [1], "steering"),
    ("allowed_token_ids", [5], "steering"),
    ("bad", ["a"], "steering"),
    ("no_repeat_ngram_size", 2, "steering"),
    ("logprobs_mode", "processed", "processed_logprobs"),
    ("use_beam_search", True, "beam_search"),
]


def declaring(**info):
    return LLM(json.dumps({"info": info}), engine=ENGINE, skip_tokenizer_init=True)


@pytest.fixture(scope="module")
def bare_server():
    with serving("--model", '{"info": {"capabilities": []}}', "--engine", ENGINE, "--skip-tokenizer-init") as server:
        yield server


@pytest.fixture(scope="module", params=["zmq", "grpc"])
def bare(request, bare_server):
    """Its engine declares no capability."""
    with LLM.connect(bare_server.address, transport=request.param) as llm:
        yield llm


def assert_refused(llm, field, capability, *arguments, **options):
    with pytest.raises(RequestError, match=f"^{field} .* engine, which lacks the capability {capability}$") as caught:
        llm.generate([5, 6], *arguments, **options)
    assert caught.value.code == StatusCode.FAILED_PRECONDITION


@pytest.mark.parametrize(("option", "value", "capability"), NEEDS + OPT_IN)
def test_an_option_that_the_engine_lacks_is_refused_by_name(bare, option, value, capability):
    assert_refused(bare, option, capability, SamplingParams(**{option: value}))


def test_those_are_all_the_options_that_need_a_capability():
    # These two do nothing unless another option turns random sampling on.
    assert {name for name, rule in RULES.items() if rule.needs} == {name for name, *_ in NEEDS + OPT_IN} | {
        "min_p",
        "seed",
    }


def test_adapters_and_split_requests_are_refused_by_name(bare):
    assert_refused(bare, "lora_request", "adapters", lora_request=LoRARequest("a"))
    split = DisaggregatedParams("context_only")
    assert_refused(bare, "disaggregated_params", "kv_transfer", disaggregated_params=split)


def test_updates_pauses_and_sleep_are_refused_by_name(bare):
    updates = (lambda: bare.update_weights({}), lambda: bare.update_weights("folder"))
    for call in (*updates, bare.pause_generation, bare.resume_generation, bare.sleep, bare.wakeup):
        with pytest.raises(RequestError, match="needs the capability weight_updates"):
            call()


def test_an_engine_that_is_not_deterministic_does_not_load_when_that_is_asked_for():
    with pytest.raises(LoadError, match="does not support deterministic"):
        scripted_llm(deterministic=True)


@pytest.mark.parametrize(
    "options",
    [
        {"n": 2, "stop_token_ids": [9], "ignore_eos": True, "truncate_prompt_tokens": 2},
        {"temperature": 0, "top_p": 0.5, "min_p": 0.1},
        {"temperature": 0.7, "top_k": 1},
        {"seed": 3},
        {"repetition_penalty": 1.0, "presence_penalty": 0.0, "min_tokens": 0, "bad_token_ids": []},
    ],
)
def test_options_that_ask_nothing_of_the_engine_need_no_capability(bare, options):
    assert bare.generate([5, 6], SamplingParams(max_tokens=3, **options)).outputs[0].token_ids == [5, 6, 5]


def test_a_declared_capability_lets_only_its_own_requests_through():
    with declaring(capabilities=["logprobs"]) as llm:
        assert llm.info.capabilities == ("logprobs",)
        assert len(llm.generate([5], SamplingParams(max_tokens=2, logprobs=1)).outputs[0].logprobs) == 2
        assert_refused(llm, "prompt_logprobs", "prompt_logprobs", SamplingParams(prompt_logprobs=1))


def test_an_engine_that_declares_nothing_is_sent_what_it_always_was():
    with declaring() as llm:
        params = SamplingParams(max_tokens=2, **{option: value for option, value, _ in NEEDS})
        assert llm.generate([5, 6], params).outputs[0].token_ids == [5, 6]
        assert_refused(llm, "lora_request", "adapters", lora_request=LoRARequest("a"))


def test_takes_adapters_and_fingerprint_still_declare_their_features():
    def of(**info):
        engine = SimpleNamespace(info=EngineInfo(vocab_size=8, max_seq_len=8, max_num_tokens=8, **info))
        return capabilities_of(engine)

    assert of() == {capability for *_, capability in NEEDS}
    assert of(takes_adapters=True) - of() == {Capability.ADAPTERS}
    assert of(fingerprint="f") - of() == {Capability.KV_TRANSFER}
    assert of(takes_adapters=True, fingerprint="f", capabilities=set()) == {Capability.ADAPTERS, Capability.KV_TRANSFER}


def test_an_engine_may_have_an_object_of_its_own_as_info():
    engine = SimpleNamespace(info=SimpleNamespace(fingerprint=""))
    assert capabilities_of(engine) == {capability for *_, capability in NEEDS}


def test_an_engine_that_wraps_the_torch_engine_still_chooses_by_those_two_fields(tiny_llama):
    engine = make_engine(tiny_llama)
    assert capabilities_of(engine) == set(Capability) - {Capability.IMAGES}
    info, for_text = engine.info, capabilities_of(engine) - {Capability.WEIGHT_UPDATES}  # A wrapper lacks its methods.
    assert capabilities_of(SimpleNamespace(info=info)) == for_text
    narrowed = SimpleNamespace(info=replace(info, takes_adapters=False, fingerprint=""))
    assert capabilities_of(narrowed) == for_text - {Capability.ADAPTERS, Capability.KV_TRANSFER}


@pytest.mark.parametrize(
    ("capabilities", "cause"),
    [
        (["logits"], "declares the capability 'logits'; the known ones are sampling, "),
        (["hidden_states"], "declares the capability hidden_states, but lacks info.hidden_size"),
        ("sampling", "must be a set of Capability, not 'sampling'"),
        (["kv_transfer"], r"lacks export_size\(\), export_blocks\(\), import_blocks\(\), info.fingerprint"),
    ],
)
def test_a_declaration_that_cannot_be_true_fails_the_load(capabilities, cause):
    with pytest.raises(LoadError, match=cause):
        declaring(capabilities=capabilities)
