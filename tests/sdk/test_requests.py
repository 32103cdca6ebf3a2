"""Inputs, options and errors."""

import math
import pickle

import numpy as np
import pytest
from grpc import StatusCode

from tailrace import BatchError, Logprob, RequestError, SamplingParams
from tests.engines import REFUSE
from tests.helpers import FOREVER, SMOL, scripted_llm

pytestmark = pytest.mark.warm_start


def tokens(output):
    return output.outputs[0].token_ids


def test_every_form_of_input(echo):
    ids, params = echo.tokenizer("one two").input_ids, SamplingParams(max_tokens=2)
    forms = ["one two", ids, tuple(ids), np.array(ids), {"prompt": "one two"}, {"prompt_token_ids": ids}]
    for output in [echo.generate(form, params) for form in forms] + echo.generate(forms, params):
        assert (output.prompt_token_ids, tokens(output), output.outputs[0].text) == (ids, ids, "one two")
        assert output.finished and output.decoding_iter == 2 and output.outputs[0].finish_reason == "length"
    assert [output.prompt for output in echo.generate(forms[:2], params)] == ["one two", None]
    assert echo.generate([]) == []


def test_each_row_has_its_own_params_and_none_is_the_default(echo):
    outputs = echo.generate([[5], [6], [7]], [SamplingParams(max_tokens=3), None, SamplingParams(max_tokens=1)])
    assert [tokens(output) for output in outputs] == [[5] * 3, [6] * 32, [7]]
    with pytest.raises(ValueError, match="1 entries for 2 inputs"):
        echo.generate([[5], [6]], [None])


def test_a_list_shows_a_progress_bar(echo, capsys):
    echo.generate([[5], [6]], use_tqdm=False)
    assert not capsys.readouterr().err
    echo.generate([[5], [6]])
    assert "2/2" in capsys.readouterr().err


def test_params_are_copied_when_submitted(echo):
    params, prompt, outputs = SamplingParams(stop_token_ids=[]), [5], []
    for count in (9, 4, 6):
        params.max_tokens = count
        outputs.append(echo.generate_async(prompt, params))
    params.stop_token_ids.append(5)
    prompt[0] = 6
    assert [tokens(output.result()) for output in outputs] == [[5] * 9, [5] * 4, [5] * 6]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([5], {"max_tokens": 0}, "max_tokens must be at least 1"),
        ("", {}, "prompt is empty; it needs at least 1"),
        ({"prompt_token_ids": []}, {}, "prompt is empty"),
        ([5, 49152], {}, "prompt_token_ids holds 49152; token ids are from 0 to 49151"),
        ([-1], {}, "prompt_token_ids holds -1"),
        ([2**40], {}, "prompt_token_ids is not valid"),
        ([1.5], {}, "prompt_token_ids is not valid"),
        ("\ud800", {}, "prompt is not valid"),
        (None, {}, "not NoneType"),
        (b"bytes", {}, "not bytes"),
        ({"prompt": "a", "multi_modal_data": {"video": []}}, {}, "multi_modal_data has 'video'"),
        ("x" * (5 << 20), {}, "max_request_bytes is 4194304"),
        ([5], {"temperature": math.nan}, "temperature must be at least 0 and finite, not nan"),
        ([5], {"temperature": math.inf}, "temperature"),
        ([5], {"temperature": "hot"}, "temperature cannot be 'hot'"),
        ([5], {"top_p": 1.5}, "top_p must be from 0 to 1"),
        ([5], {"top_k": -2}, "top_k must be at least -1"),
        ([5], {"min_p": -0.1}, "min_p"),
        ([5], {"n": 0}, "n must be from 1 to 256"),
        ([5], {"n": 257}, "n must be from 1 to 256"),
        ([5], {"min_tokens": 33}, r"min_tokens must be at most max_tokens \(32\)"),
        ([5], {"repetition_penalty": 0}, "repetition_penalty"),
        ([5], {"logprobs": 257}, "logprobs must be from 0 to 256"),
        ([5], {"prompt_logprobs": -1}, "prompt_logprobs"),
        ([5], {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ([5], {"end_id": 50000}, "end_id must be from 0 to 49151"),
        ([5], {"pad_id": 50000}, "pad_id"),
        ([5], {"bad_token_ids": [50000]}, "bad_token_ids holds 50000"),
        ([5], {"stop_token_ids": 5}, "stop_token_ids cannot be 5"),
        ([5], {"stop": [""]}, "stop string must have from 1 to 1024 bytes"),
        ([5], {"stop": ["x"] * 65}, "max_stop_strings is 64"),
        ([5], {"stop": "x", "detokenize": False}, "stop needs text"),
        ([REFUSE], {}, "does not like the prompt"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_fails_alone_and_names_the_field(echo, prompt, options, message):
    good = echo.generate_async([5, 6], SamplingParams(max_tokens=3))
    with pytest.raises(RequestError, match=message) as caught:
        echo.generate(prompt, SamplingParams(**options))
    assert caught.value.code == StatusCode.INVALID_ARGUMENT
    assert tokens(good.result()) == [5, 6, 5]


def test_too_many_logits_are_refused_before_any_is_made(echo):
    with pytest.raises(RequestError, match="max_logits_bytes") as caught:
        echo.generate([5], SamplingParams(max_tokens=FOREVER, n=256, return_generation_logits=True))
    copy = pickle.loads(pickle.dumps(caught.value))  # As a multiprocessing pool would.
    assert (copy.code, str(copy)) == (StatusCode.RESOURCE_EXHAUSTED, str(caught.value))


def test_when_rows_fail_the_others_finish(echo):
    with pytest.raises(BatchError, match=r"row 1: the prompt is empty.*1 more of the 4") as caught:
        echo.generate([[5], "", [6], None], SamplingParams(max_tokens=2))
    assert [output and tokens(output) for output in caught.value.results] == [[5, 5], None, [6, 6], None]
    assert list(caught.value.errors) == [1, 3] and isinstance(caught.value, RequestError)


def test_unsupported_options_are_refused_by_name(echo):
    SamplingParams(use_beam_search=False, length_penalty=None)
    for name in ("use_beam_search", "length_penalty", "logits_processor"):
        params = SamplingParams()
        setattr(params, name, 1)
        with pytest.raises(RequestError, match=name):
            echo.generate([5], params)
    with pytest.raises(TypeError, match="beam_search_diversity_rate"):
        SamplingParams(beam_search_diversity_rate=2)
    with pytest.raises(AttributeError):
        SamplingParams().max_token = 1
    for name in ("lora_request", "disaggregated_params"):
        with pytest.raises(RequestError, match=name):
            echo.generate([5], **{name: object()})


def test_truncation_keeps_the_last_tokens(echo):
    output = echo.generate(
        [5, 6, 7, 8], SamplingParams(truncate_prompt_tokens=2, max_tokens=3, return_context_logits=True)
    )
    assert (output.prompt_token_ids, tokens(output), output.context_logits[:, 0].tolist()) == (
        [7, 8],
        [7, 8, 7],
        [7, 8],
    )


def test_stop_tokens_and_end_id(echo):
    ids = echo.tokenizer("one two three").input_ids

    def run(**options):
        output = echo.generate(ids, SamplingParams(max_tokens=4, **options)).outputs[0]
        return output.text, output.length, output.finish_reason, output.stop_reason

    assert run(stop_token_ids=[ids[1]]) == run(stop_token_ids=[ids[1]], ignore_eos=True) == ("one", 2, "stop", ids[1])
    assert run(stop_token_ids=[ids[1]], include_stop_str_in_output=True) == ("one two", 2, "stop", ids[1])
    assert run(end_id=ids[2]) == ("one two", 3, "stop", None)
    assert run(end_id=ids[2], ignore_eos=True) == ("one two threeone", 4, "length", None)


def test_text_options(echo):
    def text(**options):
        return echo.generate("a<|im_end|>b", SamplingParams(max_tokens=3, **options)).outputs[0].text

    assert (text(), text(skip_special_tokens=False), text(detokenize=False)) == ("ab", "a<|im_end|>b", "")


def test_logprobs_and_what_was_not_asked_for(echo):
    output = echo.generate([5, 6, 7], SamplingParams(max_tokens=2, logprobs=2, prompt_logprobs=0)).outputs[0]
    assert output.logprobs == [{token: Logprob(-1, 1), token + 1: Logprob(-2, 2)} for token in (5, 6)]
    assert output.prompt_logprobs == [{token: Logprob(-1, 1)} for token in (6, 7, 5)]
    assert output.cumulative_logprob == -2
    plain = echo.generate([5])
    extras = ("logprobs", "prompt_logprobs", "cumulative_logprob", "generation_logits")
    assert [getattr(plain.outputs[0], name) for name in extras] == [None] * 4 and plain.context_logits is None


def test_more_logprobs_than_one_frame_or_message_holds(echo):
    prompt = [40_000 + n % 7 for n in range(40_000)]
    output = echo.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=256))
    scores = output.outputs[0].prompt_logprob_tensors  # As dicts, they would take gigabytes.
    assert sum(each.nbytes for each in scores) > echo.info.limits["max_frame_bytes"]
    assert scores.token_ids.tolist() == prompt[1:] + prompt[:1]


def test_changing_the_prompts_ids_changes_nothing_else(echo):
    output = echo.generate([5, 6], SamplingParams(return_context_logits=True))
    output.prompt_token_ids.extend(output.outputs[0].token_ids)
    assert output.prompt_token_ids == [5, 6] == output.context_logits[:, 0].tolist()


def test_a_text_that_cannot_fit_is_refused_without_being_tokenized():
    with scripted_llm(tokenizer=SMOL, max_seq_len=100) as llm:
        with pytest.raises(RequestError, match="3000000 characters, too many for the 100 tokens that max_seq_len"):
            llm.generate("word, " * 500_000)
        assert llm.generate("word, " * 5000, SamplingParams(truncate_prompt_tokens=5)).finished


def test_chat_takes_one_conversation_or_many(echo):
    talks = [[{"role": "user", "content": word}] for word in ("one", "two")]
    expected = [
        echo.tokenizer.apply_chat_template(talk, add_generation_prompt=True, return_dict=False) for talk in talks
    ]
    assert [output.prompt_token_ids for output in echo.chat(talks)] == expected
    parts = [{"role": "user", "content": [{"type": "text", "text": "one"}]}]
    assert echo.chat(parts).prompt_token_ids == echo.chat_async(talks[0]).result().prompt_token_ids == expected[0]
    assert len(echo.chat(talks[0], add_generation_prompt=False).prompt_token_ids) < len(expected[0])


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "messages is empty"),
        (
            [{"role": "user", "content": "a"}],
            {"add_generation_prompt": False, "chat_template_kwargs": {"continue_final_message": "\ud800"}},
            "template refused",
        ),
        ("hello", {}, "a dict with a role"),
        ([{"role": "user"}], {}, "no content"),
        ([{"role": "user", "content": [{"type": "video_url"}]}], {}, "only text and image_url"),
        ([{"role": "user", "content": "a"}], {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
    ],
)
def test_a_bad_conversation(echo, messages, options, message):
    with pytest.raises(RequestError, match=message):
        echo.chat(messages, **options)
