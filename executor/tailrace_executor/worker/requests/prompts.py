"""Turns a request's text, chat messages or token ids into a prompt, and checks that the model can take it."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tailrace_executor.engine import PromptImage
from tailrace_executor.worker.loader import LoadedModel
from tailrace_executor.worker.requests.prompt_images import PromptImages
from tailrace_rpc.errors import RequestError, describe
from tailrace_rpc.v1.inference_pb2 import Chat, ChatMessage, ContentPart, GenerateRequest

_FEW_MESSAGES = 64  # No template takes long over these, so they need no time limit, which slows a template down.


class Prompt(NamedTuple):
    token_ids: list[int]
    images: tuple[PromptImage, ...] = ()


class Prompts:
    """Thread-safe."""

    def __init__(self, loaded: LoadedModel) -> None:
        model, limits = loaded.engine.info, loaded.info.limits
        self._tokenizer = loaded.tokenizer
        self._vocab_size = model.vocab_size
        self._render_seconds = limits.stall_timeout
        cache_tokens = model.num_blocks * model.tokens_per_block or model.max_seq_len
        self.max_total_tokens = min(model.max_seq_len, cache_tokens)  # Of a prompt and its output together.
        prompt_limits = [
            (model.max_seq_len, "max_seq_len"),
            (limits.max_input_len, "max_input_len"),
            (cache_tokens, "the whole KV cache (kv_cache_config.max_tokens)"),
        ]
        if not loaded.config.enable_chunked_prefill:
            prompt_limits.append((model.max_num_tokens, "max_num_tokens without chunked prefill"))
        self._prompt_limit = min(prompt_limits, key=lambda limit: limit[0])  # The tightest, and its name.
        self._images = PromptImages(loaded)

    def tokenize(
        self,
        request: GenerateRequest,
        add_special_tokens: bool,
        payloads: Sequence[bytes] = (),
        *,
        must_fit: bool = False,
    ) -> Prompt:
        """`payloads` are the bytes of the request's images. Only the image thread may pass any."""
        kind = request.WhichOneof("input")
        if kind is None:
            raise RequestError("the request needs a prompt, prompt_token_ids or chat")
        options = self._images.read_options(
            request, _json_object("mm_processor_kwargs", request.mm_processor_kwargs_json)
        )
        if kind == "prompt_token_ids":
            return Prompt(list(request.prompt_token_ids.ids))
        if self._tokenizer is None:
            raise RequestError(f"{kind} needs a tokenizer, and skip_tokenizer_init is set; send prompt_token_ids")
        text = self._render(request.chat) if kind == "chat" else request.prompt
        most, name = self._prompt_limit
        # Megabytes take seconds to tokenize, so text that cannot possibly fit is refused first. The cheap test
        # comes before `longest_token`, which scans the vocabulary.
        if must_fit and len(text) > 8 * most and len(text) > most * self._tokenizer.longest_token:
            raise RequestError(
                f"the prompt has {len(text)} characters, too many for the {most} tokens that {name} allows"
            )
        text, images = self._images.expand(request, text, payloads, options, self._prompt_limit)
        # A chat template writes the special tokens itself.
        token_ids = self._tokenizer.encode(text, add_special_tokens and kind != "chat") if text else []
        return Prompt(token_ids, self._images.place(token_ids, images))

    def check(self, prompt: list[int]) -> None:
        most, name = self._prompt_limit
        if not prompt:
            raise RequestError("the prompt is empty; it needs at least 1 token")
        if len(prompt) > most:
            raise RequestError(f"the prompt has {len(prompt)} tokens; {name} allows {most}")
        check_token_ids("prompt_token_ids", prompt, self._vocab_size)

    def _render(self, chat: Chat) -> str:
        assert self._tokenizer
        if not self._tokenizer.has_chat_template:
            raise RequestError(f"chat needs a chat template, and {self._tokenizer.source!r} has none; send a prompt")
        if not chat.messages:
            raise RequestError("chat.messages is empty; it needs at least 1 message")
        messages = [
            _json_object("extra_json", message.extra_json) | {"role": message.role, "content": self._content(message)}
            for message in chat.messages
        ]
        variables = _json_object("template_kwargs_json", chat.template_kwargs_json)
        if chat.tools_json:
            variables["tools"] = self._read_tools(chat.tools_json)
        add_generation_prompt = chat.add_generation_prompt or not chat.HasField("add_generation_prompt")
        try:
            can_be_slow = len(messages) > _FEW_MESSAGES or variables
            with _time_limit(self._render_seconds) if can_be_slow else contextlib.nullcontext():
                return self._tokenizer.render_chat(messages, add_generation_prompt, variables)
        except Exception as error:  # Templates raise whatever they like.
            raise RequestError(f"the chat template refused the messages: {describe(error)}") from error

    def _content(self, message: ChatMessage) -> str | list[dict[str, str]]:
        assert self._tokenizer
        if not message.parts:
            return [{"type": "text", "text": message.content}] if self._tokenizer.needs_parts else message.content
        if message.content:
            raise RequestError("a chat message has either content or parts, not both")
        if not any(part.image for part in message.parts) and not self._tokenizer.needs_parts:
            return "\n".join(_read_part(part)["text"] for part in message.parts)
        return list(map(_read_part, message.parts))

    def _read_tools(self, text: str) -> list[Any]:
        assert self._tokenizer
        if not self._tokenizer.chat_format.takes_tools:
            raise RequestError(f"the chat template of {self._tokenizer.source!r} takes no tools")
        if not isinstance(tools := parse_json("tools_json", text), list):
            raise RequestError("tools_json must be a JSON list")
        return tools


def _read_part(part: ContentPart) -> dict[str, str]:
    if part.HasField("text"):
        return {"type": "text", "text": part.text}
    if not part.image:
        raise RequestError("each of a chat message's parts needs text, or image set to true")
    return {"type": "image"}


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Interrupts this thread's Python code at its first function call after it has had that much CPU time.

    Some templates compare every message with every other, and would hold a planning thread for hours. A thread cannot
    be killed, but an exception from its trace function is raised in the code that is being traced.
    """
    earliest, deadline, previous = time.monotonic() + seconds, time.thread_time() + seconds, sys.gettrace()

    def check(*_: object) -> None:
        if time.monotonic() > earliest and time.thread_time() > deadline:  # The first clock is cheaper to read.
            raise TimeoutError(f"it was still running after stall_timeout ({seconds:g} s) of CPU time")

    sys.settrace(check)
    try:
        yield
    finally:
        sys.settrace(previous)


def check_token_ids(name: str, ids: Sequence[int], vocab_size: int) -> None:
    if not ids:
        return
    for token in (min(ids), max(ids)):
        if not 0 <= token < vocab_size:
            raise RequestError(f"{name} holds {token}; token ids are from 0 to {vocab_size - 1}")


def parse_json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not JSON: {error}") from None


def _json_object(name: str, text: str) -> dict[str, Any]:
    if not isinstance(value := parse_json(name, text) if text else {}, dict):
        raise RequestError(f"{name} must be a JSON object")
    return value
