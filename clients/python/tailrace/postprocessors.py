"""Custom post-processors that are ready to use, and that serve as examples for your own."""

import json
import time
import uuid
from typing import Any

from tailrace import PostprocOutput, PostprocState

__all__ = ["openai_chat_chunks"]


def openai_chat_chunks(
    output: PostprocOutput, tokenizer: Any, args: dict[str, Any] | None, state: PostprocState
) -> str:
    """OpenAI-style chat completion chunks, as server-sent events. The last result ends with `data: [DONE]`.

    `args` may have "model", "id" and "include_usage".
    """
    args = args or {}
    if state.first_call:
        state.data.update(opened=set(), finished=0, tokens=0)
        state.data["head"] = {
            "id": args.get("id") or f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": args.get("model", "tailrace"),
        }
    events = []

    def emit(**fields: Any) -> None:
        events.append(json.dumps(state.data["head"] | fields))

    delta = {"content": output.text_diff} if output.text_diff else {}
    if output.index not in state.data["opened"]:
        state.data["opened"].add(output.index)
        delta["role"] = "assistant"
    # OpenAI has no word for a cancelled output.
    reason = "stop" if output.finish_reason == "cancelled" else output.finish_reason
    if delta or reason:
        emit(choices=[{"index": output.index, "delta": delta, "finish_reason": reason}])

    state.data["tokens"] += len(output.token_ids_diff)
    state.data["finished"] += reason is not None
    if state.data["finished"] == state.n:
        if args.get("include_usage"):
            prompt, completion = state.prompt_length, state.data["tokens"]
            usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
            emit(choices=[], usage=usage)
        events.append("[DONE]")
    return "".join(f"data: {event}\n\n" for event in events)
