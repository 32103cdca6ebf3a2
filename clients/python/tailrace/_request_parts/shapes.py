"""Tells the shapes of input apart, and says what to call when an input went to the wrong method."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

_FOR_CONVERSATION = "call chat(conversation), chat_async(conversation) or generate_iter([conversation])"
_FOR_CONVERSATIONS = "call chat(conversations) or generate_iter(conversations), or chat_async once for each"
_FOR_PROMPTS = "call generate(prompts) or generate_iter(prompts), or generate_async once for each"
_AS_MESSAGE = 'make it a message: [{"role": "user", "content": text}]'


def is_conversation(value: Any) -> bool:
    """Whether `value` is a list of chat messages, rather than of token ids or of prompts."""
    first = _first(value)
    return isinstance(first, Mapping) and not _is_prompt_dict(first)


def misplaced_prompt(value: Any) -> str | None:
    """For a value that was refused as one prompt: what it is, and what to call. None if its shape is not the fault."""
    if isinstance(value, Mapping):
        if "role" in value:
            return f"this is a chat message, not a prompt; put the messages in a list, and {_FOR_CONVERSATION}"
        if "messages" in value:
            return f"an input dict cannot hold messages; take the list of messages out, and {_FOR_CONVERSATION}"
        held = value.get("prompt") if value.get("prompt") is not None else value.get("prompt_token_ids")
        if "prompt" in value and isinstance(_first(held), Number):
            return 'prompt must be text; pass token ids as {"prompt_token_ids": ids}'
        return None if isinstance(held, Mapping) else misplaced_prompt(held)
    if hasattr(value, "tolist"):  # An array or a tensor.
        value = value.tolist()
    if isinstance(value, int):
        return "a prompt is a string, a list of token ids or a dict, not int; for one prompt of ids, call generate(ids)"
    if is_conversation(value):
        return f"this is a conversation, not a prompt; {_FOR_CONVERSATION}"
    first = _first(value)
    if is_conversation(first):
        return f"this is a list of conversations, not one prompt; {_FOR_CONVERSATIONS}"
    if isinstance(first, str | list | tuple | Mapping) or getattr(first, "ndim", 0) > 0:
        return f"this is a list of prompts, not one prompt; {_FOR_PROMPTS}"
    return None


def misplaced_conversation(value: Any) -> str | None:
    """Like `misplaced_prompt`, for a value that was refused as one conversation."""
    first = _first(value)
    if isinstance(value, str):
        return (
            "this is text, not a conversation, in which each message is a dict with a role and content; "
            f"call generate(text) or generate_async(text), or {_AS_MESSAGE}"
        )
    if isinstance(first, Number) or _is_prompt_dict(value):
        return "this is a prompt, not a conversation; call generate(prompt) or generate_async(prompt)"
    if isinstance(value, Mapping):
        if "messages" in value:
            return 'a conversation is a list of messages, not a dict; call chat(row["messages"])'
        return "a conversation is a list of messages, not a dict; for one message, call chat([message])"
    if is_conversation(first):
        return f"this is a list of conversations, not one conversation; {_FOR_CONVERSATIONS}"
    if isinstance(first, str) or isinstance(_first(first), Number) or _is_prompt_dict(first):
        return f"this is a list of prompts, not a conversation; {_FOR_PROMPTS}"
    return None


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and value else None


def _is_prompt_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" not in value and ("prompt" in value or "prompt_token_ids" in value)
