"""Incremental detokenization. The pieces always join to what decoding all the tokens at once would give.

Each call decodes a short window: the tokens that last became final, for context, and those since.
Text stays tentative while later tokens could still change it:
- U+FFFD at the end may be the start of a character;
- in a run of byte-fallback tokens, one invalid byte turns the whole run into U+FFFD.

The output of a raw prompt starts with one token of context, since a decoder may treat a text's first token
differently: SentencePiece drops its leading space. That token never ends inside a character, so the prompt's bytes
never join the output's.
"""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
# Kinds of token, in an order such that skipping one kind also skips those before it.
_DROPPED, _SPECIAL, _BYTE, _TEXT = range(4)


class Vocabulary:
    """A tokenizer, and what kind of token each id is."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.special_texts: dict[int, str] = {number: token.content for number, token in added.items() if token.special}
        self.kind = lru_cache(maxsize=None)(self._kind)

    def _kind(self, token: int) -> int:
        piece = self.tokenizer.id_to_token(token)
        if piece is None:  # Models often have more rows of logits than the tokenizer has tokens.
            return _DROPPED
        return _SPECIAL if token in self.special_texts else _BYTE if _BYTE_TOKEN.fullmatch(piece) else _TEXT

    def context_after(self, prompt_tail: Sequence[int], prompt_length: int, skip_special_tokens: bool) -> list[int]:
        """The context for a `Detokenizer` that continues a prompt. It is empty if no text comes before the output."""
        skipped = _SPECIAL if skip_special_tokens else _DROPPED
        for token in reversed(prompt_tail):
            if self.kind(token) > skipped:
                return [token] if self._ends_a_character(token) else self._stand_in
        # All of the tail is skipped. The tokens before it, if there are any, are taken to have text.
        return self._stand_in if 0 < len(prompt_tail) < prompt_length else []

    def _ends_a_character(self, token: int) -> bool:
        return self.kind(token) != _BYTE and not self.tokenizer.decode([token], False).endswith("\ufffd")

    @cached_property
    def _stand_in(self) -> list[int]:
        """A token of plain text, to stand for the end of a prompt that cannot be context itself."""
        tokens = range(self.tokenizer.get_vocab_size())
        return next(([token] for token in tokens if self.kind(token) == _TEXT and self._ends_a_character(token)), [])


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, skip_special_tokens: bool, context: Sequence[int] = ()) -> None:
        self._vocabulary = vocabulary
        self._skipped = _SPECIAL if skip_special_tokens else _DROPPED
        self._window: list[int] = list(context)
        self._context = len(context)  # Tokens at the window's start that are only context.
        # Characters of the window's text that were returned already, or are the prompt's.
        self._returned = len(vocabulary.tokenizer.decode(self._window, False)) if context else 0
        self.tentative = ""  # What follows the text returned so far, if the output ends here.

    def add(self, token: int) -> str:
        """Takes the next token, and returns the text that has now become final."""
        kind = self._vocabulary.kind(token)
        if kind <= self._skipped:
            return ""
        decode = self._vocabulary.tokenizer.decode
        self._window.append(token)
        text: str = decode(self._window, False)
        end = self._returned  # Where the final text ends. A byte token makes nothing final.
        if kind != _BYTE:
            end = max(end, len(text) - 1 if text.endswith("\ufffd") else len(text))
        final, self.tentative = text[self._returned : end], text[end:]
        self._returned = end
        if final and not self.tentative:  # Slide the window: the tokens just finished are the new context.
            del self._window[: self._context]
            self._context = len(self._window)
            self._returned = len(decode(self._window, False))
        return final
