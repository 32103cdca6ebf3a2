"""The table of sampling options, against the proto, the SDK and the engine's interface."""

import math
from dataclasses import fields

import pytest
from google.protobuf.descriptor import FieldDescriptor

from tailrace import AdditionalModelOutput, GuidedDecodingParams, SamplingParams
from tailrace._params import write_sampling_params
from tailrace.v1 import inference_pb2
from tailrace_executor.engine import Sampling
from tailrace_rpc.sampling_options import RULES, SamplingOptions

PROTO = inference_pb2.SamplingParams.DESCRIPTOR.fields_by_name
IN_THE_CALLER = {"logits_processor", "apply_batched_logits_processor"}  # The SDK acts on these itself.
MESSAGES = {"guided_decoding", "additional_model_outputs"}


def other_than_default(name):
    field = PROTO[name]
    if name == "logit_bias":
        return {7: 0.5}
    if field.type == FieldDescriptor.TYPE_BOOL:
        return not RULES[name].default
    value = "float16" if field.type == FieldDescriptor.TYPE_STRING else 7
    return [value] if field.is_repeated else value


def test_the_table_the_proto_and_the_sdk_have_the_same_options():
    assert set(RULES) == set(PROTO) == {field.name for field in fields(SamplingParams)} - IN_THE_CALLER


@pytest.mark.filterwarnings("ignore:n=7 with greedy sampling")
@pytest.mark.parametrize("name", [name for name in RULES if name not in MESSAGES])
def test_an_option_gets_from_the_sdk_to_the_worker_and_changes_no_other(name):
    value, message = other_than_default(name), inference_pb2.SamplingParams()
    write_sampling_params(SamplingParams(**{name: value}), message)
    assert SamplingOptions.from_message(message) == SamplingOptions(**{name: value})


def test_so_does_a_guide_which_becomes_a_message():
    message = inference_pb2.SamplingParams()
    write_sampling_params(SamplingParams(guided_decoding=GuidedDecodingParams(regex="a")), message)
    expected = inference_pb2.GuidedDecodingParams(regex="a")
    assert SamplingOptions.from_message(message) == SamplingOptions(guided_decoding=expected)


@pytest.mark.parametrize(
    ("given", "gather_context"),
    [("a", True), (AdditionalModelOutput("a"), False), (AdditionalModelOutput("a", True), True)],
)
def test_so_does_an_additional_output_whose_bare_name_asks_for_the_prompt_too(given, gather_context):
    message = inference_pb2.SamplingParams()
    write_sampling_params(SamplingParams(additional_model_outputs=[given]), message)
    expected = inference_pb2.AdditionalModelOutput(name="a", gather_context=gather_context)
    assert SamplingOptions.from_message(message) == SamplingOptions(additional_model_outputs=[expected])


@pytest.mark.parametrize("name", RULES)
def test_leaving_an_option_out_means_the_same_everywhere(name):
    default, field = RULES[name].default, PROTO[name]
    # The SDK leaves out an option that is at its own default.
    assert getattr(SamplingParams(), name) in (None, default)
    # So does protobuf, for a zero in a field that is not `optional`.
    assert field.has_presence or (default in ((), {}) if field.is_repeated else default == field.default_value)


def test_a_boolean_is_read_by_its_value_and_not_by_its_presence():
    options = SamplingOptions.from_message(inference_pb2.SamplingParams(detokenize=False, add_special_tokens=True))
    assert options == SamplingOptions(detokenize=False)


def test_a_top_k_of_minus_one_reaches_an_engine_as_zero_and_samples_as_zero_does():
    minus_one, zero = (SamplingOptions.from_message(inference_pb2.SamplingParams(top_k=k)) for k in (-1, 0))
    assert minus_one == zero and (zero.top_k, zero.effective_temperature, zero.is_greedy) == (0, 1, False)


def test_every_float_has_bounds_and_every_default_is_within_them():
    for name, rule in RULES.items():
        assert rule.bounds or PROTO[name].type != FieldDescriptor.TYPE_DOUBLE, f"{name} would let NaN through"
        if rule.bounds and rule.default is not None:
            least, most = rule.bounds
            assert least <= rule.default <= most and math.isfinite(rule.default)


def test_whatever_an_engine_is_given_of_sampling_is_an_option_with_a_capability():
    for field in fields(Sampling):
        assert RULES[field.name].needs and RULES[field.name].default in (None, field.default)
