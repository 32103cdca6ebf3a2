"""Sends the prompt of a command or of a dataset's row, with its images."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import click

from tailrace import LLM, RequestOutput, SamplingParams


def _parse_object(context: click.Context, parameter: click.Parameter, text: str | None) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text or "{}"), dict):
            return value
    except ValueError as error:
        raise click.BadParameter(f"it is not JSON: {error}") from None
    raise click.BadParameter("it must be a JSON object")


processor_kwargs_flag = click.option(
    "--mm-processor-kwargs",
    metavar="JSON",
    callback=_parse_object,
    help="""Options for the model's image processor, such as '{"do_image_splitting": false}'.""",
)


def user_turn(text: str, images: Sequence[Any]) -> list[dict[str, Any]]:
    """A conversation of one message, whose images come before its text."""
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return [{"role": "user", "content": parts if images else text}]


def submit_prompt(
    llm: LLM,
    prompt: str | Sequence[int],
    images: Sequence[str],
    params: SamplingParams,
    *,
    chat: bool,
    mm_processor_kwargs: Mapping[str, Any],
    **options: Any,
) -> RequestOutput:
    """With `chat`, a text is a user's turn. Otherwise it needs a placeholder for each image."""
    processor_kwargs = mm_processor_kwargs if images else None
    if chat and isinstance(prompt, str):
        return llm.chat_async(user_turn(prompt, images), params, mm_processor_kwargs=processor_kwargs, **options)
    if not images:
        return llm.generate_async(prompt, params, **options)
    inputs = {"prompt": prompt, "multi_modal_data": {"image": images}, "mm_processor_kwargs": processor_kwargs}
    return llm.generate_async(inputs, params, **options)
