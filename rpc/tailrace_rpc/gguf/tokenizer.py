"""Builds the tokenizer that a GGUF file describes, so that it gives the ids that llama.cpp gives.

transformers' own conversion is not used: it splits text as GPT-2 does for any pre-tokenizer that it does not know,
SmolLM's among them, and ignores whether a vocabulary wants a space before the text.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from tailrace_rpc.gguf.header import read_header

_SPACE = "\u2581"  # How SentencePiece writes a space.
_ADVICE = "name the original model with tokenizer=, or pass skip_tokenizer_init=True"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file names one end-of-sequence token, though a chat model may end its turn with another of these.
_END_TOKENS = frozenset(
    {"<|endoftext|>", "<|end_of_text|>", "<eos>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"}
)


class _Splitting(NamedTuple):
    """How a byte-level vocabulary cuts text into words. A file gives only a name for this."""

    patterns: tuple[str, ...]  # Each cuts the pieces that the one before it left.
    prefers_whole_words: bool = False  # Whether a word that is a token is taken as it is, with no merging.
    adds_bos: bool = False  # Unless the file says.
    composes_accents: bool = False  # Whether the text is put in Unicode's form NFC.


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS, _BLANKS = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_BLANKS}"
_QWEN2 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_BLANKS}"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_TEKKEN = "|".join([*_CASED_WORDS, r"\p{N}", rf"{_SYMBOLS}[\r\n/]*", _BLANKS])
_GPT4O = "|".join([*(f"{word}{_SUFFIX}?" for word in _CASED_WORDS), r"\p{N}{1,3}", rf"{_SYMBOLS}[\r\n/]*", _BLANKS])
_SPLITTINGS = {
    "gpt-2": _Splitting((_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting((r"\p{N}", _GPT2))),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"), _Splitting((_LLAMA3,), prefers_whole_words=True, adds_bos=True)
    ),
    **dict.fromkeys(("dbrx", "smaug-bpe"), _Splitting((_LLAMA3,))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting((_QWEN2,), composes_accents=True)),
    "tekken": _Splitting((_TEKKEN,), prefers_whole_words=True, adds_bos=True),
    "gpt-4o": _Splitting((_GPT4O,)),
}


def tokenizer_arguments(paths: Sequence[str]) -> dict[str, Any]:
    """Keyword arguments for transformers' `PreTrainedTokenizerFast`. Raises ValueError."""
    metadata = read_header(paths).metadata
    settings = _with_prefix(metadata, "tokenizer.ggml.")
    kind, name = settings.get("model", "none"), settings.get("pre", "default")
    if kind not in ("llama", "gpt2"):
        raise ValueError(f"its kind of tokenizer, {kind!r}, is not supported; {_ADVICE}")
    if kind == "gpt2" and name not in _SPLITTINGS:
        raise ValueError(f"its pre-tokenizer, {name!r}, is not supported; {_ADVICE}")
    try:
        backend = _sentencepiece(settings) if kind == "llama" else _byte_level(settings, _SPLITTINGS[name])
        _add_whole_tokens(backend, settings, metadata.get("general.name", ""))
        ids = {role: settings.get(f"{key}_token_id") for role, key in _ROLES.items()}
        roles = {role: backend.id_to_token(number) for role, number in ids.items() if number is not None}
    except Exception as error:  # `tokenizers` raises plain Exceptions.
        raise ValueError(f"its tokenizer is damaged ({error!r}); {_ADVICE}") from error
    template, others = metadata.get("tokenizer.chat_template"), _with_prefix(metadata, "tokenizer.chat_template.")
    return {
        "tokenizer_object": backend,
        "chat_template": {"default": template} | others if template and others else template,
        "add_bos_token": settings.get("add_bos_token", kind == "llama" or _SPLITTINGS[name].adds_bos),
        "add_eos_token": settings.get("add_eos_token", False),
        **roles,
    }


def end_token_ids(metadata: Mapping[str, Any]) -> list[int]:
    """The tokens that end an output. The end-of-sequence token comes first."""
    settings = _with_prefix(metadata, "tokenizer.ggml.")
    named = [settings.get(f"{role}_token_id") for role in ("eos", "eot", "eom")]
    known = [number for number, token in enumerate(settings.get("tokens", ())) if token in _END_TOKENS]
    return [number for number in named + known if isinstance(number, int)]


def _with_prefix(metadata: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def _byte_level(settings: Mapping[str, Any], splitting: _Splitting) -> Tokenizer:
    vocabulary = {token: number for number, token in enumerate(settings["tokens"])}
    merges = [tuple(merge.split(" ")) for merge in settings["merges"]]
    tokenizer = Tokenizer(BPE(vocabulary, merges, ignore_merges=splitting.prefers_whole_words))
    if splitting.composes_accents:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(settings: Mapping[str, Any]) -> Tokenizer:
    """SentencePiece joins the neighbors that make the best-scoring token, so each cut of a token is a merge."""
    tokens, scores = settings["tokens"], settings["scores"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    best_first = sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
    cuts = ((token[:cut], token[cut:]) for token in best_first for cut in range(len(token) - 1, 0, -1))
    merges = [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]
    unknown = tokens[settings.get("unknown_token_id", 0)]
    tokenizer = Tokenizer(BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings.get("add_space_prefix", True):
        encoding.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return tokenizer


def _add_whole_tokens(tokenizer: Tokenizer, settings: Mapping[str, Any], model_name: str) -> None:
    """Adds the tokens that are found in the text before it is split, such as `<|im_start|>` and `<think>`."""
    # Phi-3's swallow the white space after them, which only the model's name tells.
    is_phi3 = re.search("phi[- ]?3", model_name, re.IGNORECASE) is not None
    added = []
    for token, kind in zip(settings["tokens"], settings.get("token_type", ()), strict=False):
        is_special = kind in (TokenType.CONTROL, TokenType.UNKNOWN)
        if is_special or kind == TokenType.USER_DEFINED:
            strips = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(token, special=is_special, normalized=False, rstrip=strips))
    tokenizer.add_tokens(added)
