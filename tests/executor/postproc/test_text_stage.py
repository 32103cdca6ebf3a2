"""A request's text from start to end: after a prompt, at special tokens, and with many outputs."""

import functools
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from tailrace import SamplingParams
from tailrace_executor.postproc.custom import Toolkit
from tailrace_executor.postproc.stop_matcher import StopMatcher
from tailrace_executor.postproc.stop_strings import StopStrings
from tailrace_executor.postproc.text import TextStage
from tailrace_rpc.internal.v1.frames_pb2 import ResultFrame
from tailrace_rpc.internal.v1.processes_pb2 import TextJob
from tailrace_rpc.output_ids import make_output_id
from tailrace_rpc.v1.inference_pb2 import FINISH_REASON_LENGTH
from tests.executor.postproc.test_text import byte_fallback, byte_level

TAIL = 8


@functools.cache
def metaspace():
    """Decodes as T5 does."""
    pieces = ["▁", "▁a", "b", "▁▁", "é", "."]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(["<s>"])
    return Toolkit(tokenizer, {}).vocabulary, st.integers(0, len(pieces) + 1)


def ids_of(tokenizer, *pieces):
    return [tokenizer.token_to_id(piece) for piece in pieces]


def generate(tokenizer, prompt, tokens, skip=True, **options):
    """The text, the stop string and the number of tokens that a client gets, from one frame for each token."""
    stage, output_id = TextStage(Toolkit(tokenizer, {}), lambda: None), make_output_id(1, 0)
    job = TextJob(request_id=1, n=1, detokenize=True, skip_special_tokens=skip, **options)
    job.MergeFrom(TextJob(prompt_tail=prompt[-TAIL:], prompt_length=len(prompt)))
    stage.start(job)
    text = ""
    for count, token in enumerate(tokens, 1):
        frame = ResultFrame(token_outputs=[output_id], tokens=[token])
        if count == len(tokens):
            frame.endings.add(output_id=output_id, finish={"reason": FINISH_REASON_LENGTH})
        endings = stage.apply(frame)
        text += "".join(frame.texts)
        if endings:
            return text, endings[0].finish.stop_string, count
    raise AssertionError("the output did not end")


@pytest.mark.parametrize("kind", [byte_level, byte_fallback, metaspace])
@settings(max_examples=400)
@given(data=st.data(), skip=st.booleans())
def test_a_prompt_and_its_text_join_to_the_decoding_of_all_tokens(kind, data, skip):
    vocabulary, token = kind()
    tokenizer, special = vocabulary.tokenizer, min(vocabulary.special_texts)
    decode = functools.partial(tokenizer.decode, skip_special_tokens=skip)
    prompt = data.draw(st.lists(token, min_size=1, max_size=TAIL + 4))
    if decode(prompt):
        prompt += [special] * data.draw(st.sampled_from([0, 0, 1, TAIL]))
    else:  # Whether a prompt has no text at all can be seen only if it is no longer than its tail.
        prompt = prompt[:TAIL]
    tokens = data.draw(st.lists(token, min_size=1, max_size=8))
    text, before, alone = generate(tokenizer, prompt, tokens, skip)[0], decode(prompt), decode(tokens)

    assert text.lstrip(" ") == alone.lstrip(" ")  # Nothing of the prompt leaks.
    if not before.endswith("\ufffd") and not alone.startswith("\ufffd"):  # No character is cut where the two meet.
        assert before + text == decode(prompt + tokens)


def test_an_indent_keeps_its_first_space_and_a_stop_string_can_match_it():
    tokenizer = byte_fallback()[0].tokenizer
    prompt, tokens = ids_of(tokenizer, "<s>", "▁a", "<0x0A>"), ids_of(tokenizer, "▁▁", "▁▁", "b")
    assert generate(tokenizer, prompt, tokens) == ("    b", "", 3)
    assert generate(tokenizer, prompt, tokens, stop=["    "]) == ("", "    ", 2)
    assert generate(tokenizer, prompt, tokens, stop=["\n "]) == ("    b", "", 3)
    assert generate(tokenizer, [], tokens) == ("   b", "", 3)  # A chat has no tail.


def test_a_tail_that_starts_inside_a_character_does_not_spoil_the_outputs_bytes():
    tokenizer = byte_fallback()[0].tokenizer
    euro = ids_of(tokenizer, *(f"<0x{byte:02X}>" for byte in "€".encode()))
    assert generate(tokenizer, euro * 3, euro)[0] == generate(tokenizer, euro[:2], euro)[0] == "€"


@pytest.mark.parametrize(
    ("stop", "options", "expected"),
    [
        ("<s>", {}, ("ab\n", "<s>", 4)),
        ("<s>", {"skip": False}, ("ab\n", "<s>", 4)),
        ("<s>", {"include_stop": True}, ("ab\n", "<s>", 4)),
        ("<s>", {"min_tokens": 5}, ("ab\n a", "<s>", 6)),
        ("b\n<s>", {}, ("a", "b\n<s>", 4)),
        ("\n<s> a", {}, ("ab", "\n<s> a", 5)),
        ("\n<s> a", {"include_stop": True}, ("ab\n a", "\n<s> a", 5)),
        ("<s> a<s>", {}, ("ab\n", "<s> a<s>", 6)),
        ("\n a", {}, ("ab", "\n a", 5)),
        ("b\n<s>b", {}, ("ab\n ab", "", 7)),
        ("s", {}, ("ab\n ab", "", 7)),
        ("> a", {}, ("ab\n ab", "", 7)),
    ],
)
def test_a_stop_string_with_a_special_token(stop, options, expected):
    tokenizer = byte_fallback()[0].tokenizer
    tokens = ids_of(tokenizer, "▁a", "b", "<0x0A>", "<s>", "▁a", "<s>", "b")
    assert generate(tokenizer, [], tokens, stop=[stop], **options) == expected


words = functools.partial(st.text, "ab", min_size=1, max_size=3)
pieces = words() | st.sampled_from(["<a>", "<bb>"])


@settings(max_examples=1000)
@given(st.lists(pieces, max_size=10), st.lists(st.lists(pieces, min_size=1, max_size=3), min_size=1, max_size=3))
def test_the_output_ends_at_the_first_stop_string_with_or_without_the_skipped_tokens(tokens, stop_pieces):
    def visible(text):
        return text.replace("<a>", "").replace("<bb>", "")

    stops = ["ab" + "".join(each) if len(each[0]) < 2 else "".join(each) for each in stop_pieces]
    matcher, shown, full = StopMatcher(StopStrings(stops), False), "", ""
    for token in tokens:
        shown += matcher.add(visible(token), skipped="" if visible(token) else token)
        for unit in visible(token) or [token]:
            full += unit
            cuts = [visible(text[: -len(s)]) for text in (full, visible(full)) for s in stops if text.endswith(s)]
            if cuts:
                assert matcher.matched and shown == min(cuts, key=len)
                return
        # "bb" does not match inside "<bb>".
        assert matcher.matched is None and shown + matcher.held == visible(full)


@pytest.mark.warm_start
def test_a_special_token_as_a_stop_string_ends_a_request(echo):
    def complete(**options):
        (output,) = echo.generate("one two<|im_end|>three", SamplingParams(max_tokens=9, **options)).outputs
        return output.text, len(output.token_ids), output.finish_reason, output.stop_reason

    assert complete(stop="<|im_end|>", ignore_eos=True) == ("one two", 3, "stop", "<|im_end|>")
    assert complete(stop="two<|im_end|>", end_id=2) == ("one ", 3, "stop", "two<|im_end|>")
    assert complete(stop="<|im_end|>", end_id=2) == ("one two", 3, "stop", None)
    assert complete(stop="<|im_end|>", stop_token_ids=[2], ignore_eos=True) == ("one two", 3, "stop", 2)


@pytest.mark.parametrize(
    "options", [{"end_token_ids": range(49_000)}, {"stop": [f"{number:01024}" for number in range(64)]}]
)
def test_the_outputs_of_a_request_share_its_tables(options):
    def peak_bytes(n):
        stage = TextStage(Toolkit(byte_level()[0].tokenizer, {}), lambda: None)
        job = TextJob(n=n, detokenize=True, **options)
        tracemalloc.start()
        try:
            stage.start(job)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(256) - peak_bytes(1) < 256 * 2048
