"""The tokenizer that is built from a GGUF file's metadata."""

import pytest
from gguf import TokenType
from tailrace.v1.control_pb2 import WorkerConfig
from transformers import AutoTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer

from tailrace import LoadError
from tailrace_executor.tokenizer import Tokenizer
from tests.executor.engine.model.formats.gguf_files import TOKENIZER, byte_level_metadata, write_file
from tests.helpers import GPT2, ROOT, SMOL

TEXTS = [
    "",
    " leading and trailing  ",
    "In 1984,  3.14159 was   42;\n\n 7 x²  ½\r\n\tdone",
    "I'M sure they'll say it's HTTPServer's fault...\n",
    "naïve cafe\u0301, Привет, 你好世界, مرحبا, 🦙👩‍👩‍👧",
    "<|im_start|>user\nhi<|im_end|> <|endoftext|>x",
    (ROOT / "README.md").read_text(),
    (ROOT / "pyproject.toml").read_text(),
]


def load(tmp_path, metadata):
    path = write_file(tmp_path / "vocabulary.gguf", "llama", metadata)
    return Tokenizer(path, WorkerConfig(model=path))


def assert_same(ours, original):
    for text in TEXTS:
        ids = original.encode(text)
        assert ours.encode(text, add_special_tokens=True) == ids
        assert ours.backend.decode(ids) == original.backend_tokenizer.decode(ids)


@pytest.mark.parametrize(("name", "pre_tokenizer"), [(SMOL, "smollm"), (GPT2, "gpt-2")])
def test_it_gives_the_original_tokenizers_ids_text_and_chat(name, pre_tokenizer, tmp_path):
    # This class runs tokenizer.json as it is. `AutoTokenizer` leaves out SmolLM2's splitting of digits.
    original = (PreTrainedTokenizerFast if name == SMOL else AutoTokenizer).from_pretrained(name)
    ours = load(tmp_path, byte_level_metadata(original, pre_tokenizer))
    assert_same(ours, original)
    assert (ours.end_token_ids, ours.has_chat_template) == ((original.eos_token_id,), name == SMOL)
    if ours.has_chat_template:
        messages = [{"role": "user", "content": "hi"}]
        expected = original.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert ours.render_chat(messages, True, {}) == expected


def test_it_splits_text_as_qwen_does(tmp_path):
    metadata = byte_level_metadata(gpt2 := AutoTokenizer.from_pretrained(GPT2), "qwen2")
    merges = [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]
    assert_same(load(tmp_path, metadata), Qwen2Tokenizer(vocab=gpt2.get_vocab(), merges=merges))


def test_llama_3_starts_with_bos_groups_three_digits_and_prefers_whole_words(tmp_path):
    settings = {"model": "gpt2", "pre": "llama-bpe", "tokens": ["<s>", "1", "11", "111"], "merges": ["1 1"]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (settings | {"bos_token_id": 0}).items()}
    assert load(tmp_path, metadata).encode("11111", add_special_tokens=True) == [0, 3, 2]


@pytest.mark.parametrize(
    ("changes", "text", "pieces"),
    [
        ({}, "abc", "<s> ▁ a bc"),  # The better score wins, though "ab" comes first.
        ({}, "aé", "<s> ▁ a <0xC3> <0xA9>"),
        ({}, "<|end|> a<think>", "<s> <|end|> ▁ ▁ a <think>"),
        ({"general.name": "Phi 3"}, "<|end|>\n a", "<s> <|end|> ▁ a"),
        ({"tokenizer.ggml.add_space_prefix": False, "tokenizer.ggml.add_bos_token": False}, "a c", "a ▁ c"),
    ],
)
def test_a_sentencepiece_vocabulary(changes, text, pieces, tmp_path):
    kinds = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "<|end|>": TokenType.CONTROL}
    kinds |= {"<think>": TokenType.USER_DEFINED, "<0xC3>": TokenType.BYTE, "<0xA9>": TokenType.BYTE}
    tokens = [*kinds, "▁", "a", "b", "c", "ab", "bc"]
    vocabulary = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [-2.0 if token == "ab" else -1.0 for token in tokens],
        "tokenizer.ggml.token_type": [int(kinds.get(token, TokenType.NORMAL)) for token in tokens],
    }
    tokenizer = load(tmp_path, TOKENIZER | vocabulary | changes)
    ids = tokenizer.encode(text, add_special_tokens=True)
    assert [tokens[number] for number in ids] == pieces.split()
    if "<|end|>" not in text:
        assert tokenizer.backend.decode(ids) == text
    assert tokenizer.backend.decode([1, 2, 3]) == "<think>"


def test_a_template_for_tools_is_used_with_tools(tmp_path):
    tokenizer = load(tmp_path, TOKENIZER | {"tokenizer.chat_template.tool_use": "{{ tools[0].name }}"})
    messages = [{"role": "user", "content": "hi"}]
    assert tokenizer.render_chat(messages, False, {}) == "<|im_start|>hi<|im_end|>"
    assert tokenizer.render_chat(messages, False, {"tools": [{"name": "add"}]}) == "add"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": "bert"}, "kind of tokenizer, 'bert', is not supported"),
        ({"model": "gpt2", "pre": "viking"}, "pre-tokenizer, 'viking', is not supported"),
        ({"model": "gpt2", "pre": "gpt-2", "merges": ["no such"]}, "tokenizer is damaged"),
        ({"scores": None}, "tokenizer is damaged"),
    ],
)
def test_another_tokenizer_is_refused_with_a_way_around(changes, cause, tmp_path):
    with pytest.raises(LoadError, match=f"{cause}.*tokenizer="):
        load(tmp_path, TOKENIZER | {f"tokenizer.ggml.{key}": value for key, value in changes.items()})
