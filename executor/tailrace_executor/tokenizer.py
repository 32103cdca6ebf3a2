"""A Hugging Face tokenizer and its chat template. The worker owns it, so an engine sees only token ids."""

import functools
import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils import cached_file

from tailrace_executor.chat_format import describe_chat_format, find_parser, needs_parts, reasoning_markers
from tailrace_executor.hub import as_load_error, hub_options
from tailrace_rpc.errors import LoadError
from tailrace_rpc.gguf.location import find_files, is_gguf
from tailrace_rpc.gguf.tokenizer import tokenizer_arguments
from tailrace_rpc.v1.control_pb2 import WorkerConfig


class Tokenizer:
    """`backend` is the `tokenizers` library's own object, which postprocessors decode with."""

    def __init__(self, source: str, config: WorkerConfig) -> None:
        options = hub_options(config)
        if source != config.model:  # `revision` belongs to the model's repository.
            options["revision"] = None
        with as_load_error("tokenizer", source):
            if is_gguf(source):
                arguments = tokenizer_arguments(find_files(source, options["revision"]))
                self._tokenizer = PreTrainedTokenizerFast(**arguments)
            else:
                self._tokenizer = AutoTokenizer.from_pretrained(source, **options)
                if template := _processors_template(source, options["revision"]):
                    self._tokenizer.chat_template = template
        # For a folder with no tokenizer files, transformers makes one up from special tokens alone.
        has_backend = hasattr(self._tokenizer, "backend_tokenizer")
        if not has_backend or len(self._tokenizer) <= len(self._tokenizer.added_tokens_decoder):
            raise LoadError(
                f"{source!r} has no tokenizer that the `tokenizers` library can run; "
                "name one with tokenizer=, or pass skip_tokenizer_init=True"
            )
        self.source = source
        self.has_chat_template = bool(self._tokenizer.chat_template)
        self.backend = self._tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        templates = self._tokenizer.chat_template or ""  # A tokenizer may have several, by name.
        template = "".join(templates.values()) if isinstance(templates, dict) else templates
        self.needs_parts = needs_parts(template)
        self.tool_call_parser = config.tool_call_parser or find_parser(template)
        self.chat_format = describe_chat_format(
            template,
            getattr(self._tokenizer, "response_template", None),
            (token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special),
            config.tool_call_parser,
        )
        self.reasoning_markers = reasoning_markers(self.chat_format)

    @property
    def end_token_ids(self) -> tuple[int, ...]:
        """The tokenizer's end-of-sequence token, if it has one. It may be beyond the model's vocabulary."""
        token = self._tokenizer.eos_token_id
        return () if token is None else (token,)

    @functools.cached_property
    def longest_token(self) -> int:
        """The most characters that one token can stand for."""
        return max(map(len, self.backend.get_vocab()))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch call releases the GIL.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def decode(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        texts: list[str] = self.backend.decode_batch([token_ids], skip_special_tokens)
        return texts[0]

    def render_chat(
        self, messages: list[dict[str, Any]], add_generation_prompt: bool, variables: dict[str, Any]
    ) -> str:
        # Naming the template here keeps `variables` from supplying one. A template is code, which no request may bring.
        template = self._tokenizer.get_chat_template(None, variables.get("tools"))
        text: str = self._tokenizer.apply_chat_template(
            messages,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            **variables,
        )
        return text


def _processors_template(source: str, revision: str | None) -> str | None:
    """Many models that take images have a chat template for their processor, and none or a lesser one elsewhere."""
    path = cached_file(
        source,
        "chat_template.json",
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return json.loads(Path(path).read_bytes())["chat_template"] if path else None
