"""The detokenizer and the stop matcher, on a byte-level and a byte-fallback tokenizer."""

import functools

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from tailrace_executor.postproc.detokenizer import Detokenizer, Vocabulary
from tailrace_executor.postproc.stop_matcher import StopMatcher
from tailrace_executor.postproc.stop_strings import StopStrings
from tests.helpers import SMOL


@functools.cache
def byte_level():
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    pieces = tokenizer.encode("🦀 日本語 é a\n\n👨‍👩‍👧 \ufffd 𝔘").ids  # noqa: RUF001
    return Vocabulary(tokenizer), st.sampled_from([*pieces, 0, 1, 2, 60_000]) | st.integers(0, 49151)


@functools.cache
def byte_fallback():
    """Decodes as Llama 2 and Mistral do."""
    pieces = ["▁", "▁a", "b", "▁▁", "é", *(f"<0x{byte:02X}>" for byte in b"\n A\xff" + "€🦀".encode())]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(["<s>"])
    return Vocabulary(tokenizer), st.integers(0, len(pieces) + 1)


@pytest.mark.parametrize("kind", [byte_level, byte_fallback])
@settings(max_examples=400)
@given(data=st.data(), skip=st.booleans())
def test_after_every_token_the_pieces_join_to_the_one_shot_text(kind, data, skip):
    vocabulary, token = kind()
    tokens = data.draw(st.lists(token, max_size=24))
    detokenizer, text = Detokenizer(vocabulary, skip), ""
    for count, each in enumerate(tokens, 1):
        text += detokenizer.add(each)
        assert text + detokenizer.tentative == vocabulary.tokenizer.decode(tokens[:count], skip)


def test_text_is_not_held_back_and_the_window_stays_short():
    vocabulary, _ = byte_level()
    detokenizer = Detokenizer(vocabulary, True)
    for token in vocabulary.tokenizer.encode("plain words and more " * 50).ids:
        assert detokenizer.add(token) == vocabulary.tokenizer.decode([token])
        assert len(detokenizer._window) <= 2


words = functools.partial(st.text, "abc", max_size=4)


@settings(max_examples=500)
@given(st.lists(words(), max_size=10), st.lists(words(min_size=1), min_size=1, max_size=3), st.booleans())
def test_the_output_ends_at_the_first_stop_string_however_it_is_cut(pieces, stops, include):
    whole = "".join(pieces)
    end = next((end for end in range(len(whole) + 1) if whole[:end].endswith(tuple(stops))), None)
    matcher, shown, fed = StopMatcher(StopStrings(stops), include), "", 0
    for piece in pieces:
        shown += matcher.add(piece)
        fed += len(piece)
        assert (matcher.matched is not None) == (end is not None and fed >= end)
        if matcher.matched:
            assert whole[:end].endswith(matcher.matched)
            assert shown == whole[: end if include else end - len(matcher.matched)]
            return
        assert not matcher.held or any(stop.startswith(matcher.held) for stop in stops)
    assert shown + matcher.held == whole


def test_a_stop_string_made_of_a_byte_token_matches_at_that_token():
    vocabulary, _ = byte_fallback()
    detokenizer, matcher = Detokenizer(vocabulary, True), StopMatcher(StopStrings(["\n"]), False)
    tokens = [vocabulary.tokenizer.token_to_id(piece) for piece in ("▁a", "<0x41>", "<0x0A>")]
    assert [matcher.add(detokenizer.add(token), detokenizer.tentative) for token in tokens] == ["a", "", "A"]
    assert matcher.matched == "\n"
