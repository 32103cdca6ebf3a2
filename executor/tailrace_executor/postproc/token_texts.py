"""The text of single tokens, for `Logprob.decoded_token`."""

from collections.abc import Sequence
from functools import cached_property

from tokenizers import Tokenizer


class TokenDecoder:
    """Gives each token's text in the middle of a sentence.

    A SentencePiece tokenizer drops the space at the start of a text, so each token is decoded after another one.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._known: dict[int, str] = {}

    def get(self, token: int, /) -> str:
        if token not in self._known:
            (self._known[token],) = self.decode([token])
        return self._known[token]

    def decode(self, tokens: Sequence[int]) -> list[str]:
        before, prefix = self._context
        decoded = self._tokenizer.decode_batch([[*before, token] for token in tokens], False)
        # The two can merge, as when a lone byte makes a run of byte tokens invalid.
        return [
            text[len(prefix) :] if text.startswith(prefix) else self._tokenizer.decode([token], False)
            for token, text in zip(tokens, decoded, strict=True)
        ]

    @cached_property
    def _context(self) -> tuple[list[int], str]:
        before = self._tokenizer.encode("a", add_special_tokens=False).ids
        return before, self._tokenizer.decode(before, False)
