"""Turns OpenAI's messages and tools into what transformers' chat templates expect."""

from typing import Any

from pydantic_core import from_json

from tailrace_rpc.images.payloads import is_data_url
from tailrace_rpc.v1.control_pb2 import ChatFormat
from tailrace_tools.http_api.errors import ApiError
from tailrace_tools.http_api.openai.requests import ChatFields, Message

_RESERVED = ("add_generation_prompt", "chat_template", "conversation", "messages", "tokenize")  # The worker sets these.


def read_conversation(
    messages: list[Message], body: ChatFields, chat_format: ChatFormat
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The messages, and the other arguments of `LLM.chat` that shape the prompt."""
    tools = [tool.model_dump(exclude_unset=True) for tool in body.tools if body.tool_choice != "none"]
    if tools and chat_format.takes_tools and "tool_calls" not in chat_format.response_template_json:
        raise ApiError(
            400, "the server cannot tell how this model writes tool calls; start it with --tool-call-parser", "tools"
        )
    variables = dict(body.chat_template_kwargs)
    if name := next((each for each in _RESERVED if each in variables), None):
        advice = "; it is a field of the request" if name in type(body).model_fields else ""
        raise ApiError(400, f"chat_template_kwargs cannot have {name}{advice}", f"chat_template_kwargs.{name}")
    if body.reasoning_effort:
        if not chat_format.takes_reasoning_effort:
            raise ApiError(
                400, "this model's chat template takes no reasoning_effort", "reasoning_effort", "unsupported_parameter"
            )
        variables["reasoning_effort"] = body.reasoning_effort
    if body.continue_final_message:
        variables["continue_final_message"] = True
    opens_reply = not body.continue_final_message if body.add_generation_prompt is None else body.add_generation_prompt
    arguments = {
        "tools": tools,
        "add_generation_prompt": opens_reply,
        "chat_template_kwargs": variables,
        "mm_processor_kwargs": body.mm_processor_kwargs,
    }
    return [_read_message(message, f"messages[{number}]") for number, message in enumerate(messages)], arguments


def _read_message(given: Message, place: str) -> dict[str, Any]:
    # A client that appends our own reply sends keys such as "audio": null, and a template may test for a key alone.
    message = {name: value for name, value in given.model_dump().items() if value not in (None, [])}
    if given.role == "developer":
        message["role"] = "system"
    for part in given.content if isinstance(given.content, list) else ():
        if fault := _fault_of(part):
            raise ApiError(400, f"{place}.content has {fault}", f"{place}.content")
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    for call in message.get("tool_calls", ()):
        if isinstance(function := call.get("function"), dict) and isinstance(function.get("arguments"), str):
            try:
                function["arguments"] = from_json(function["arguments"] or "{}")
            except ValueError as error:
                raise ApiError(
                    400, f"{place}.tool_calls has arguments that are not JSON: {error}", f"{place}.tool_calls"
                ) from None
    return message


def _fault_of(part: dict[str, Any]) -> str | None:
    """The SDK would open any path or URL that a part names, so this must let none through."""
    if (kind := part.get("type")) == "text":
        return None if isinstance(part.get("text"), str) else "a text part with no text"
    if kind != "image_url":
        return f"a part of the type {kind!r:.60}; only text and image_url are supported"
    url = image.get("url") if isinstance(image := part.get("image_url"), dict) else image
    if not isinstance(url, str):
        return "a part of the type 'image_url' with no url"
    return None if is_data_url(url) else "an image_url that is not a data: URL; this server fetches nothing"
