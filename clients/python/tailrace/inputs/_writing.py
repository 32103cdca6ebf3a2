"""Finds the images in a prompt or a chat message, and writes them into a request."""

import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

from PIL.Image import Image

from tailrace.inputs._sources import read_source
from tailrace_rpc.errors import RequestError
from tailrace_rpc.images.payloads import blaming_image
from tailrace_rpc.limits import MAX_IMAGE_BYTES
from tailrace_rpc.v1.inference_pb2 import ChatMessage, GenerateRequest
from tailrace_rpc.wire import check_image_bytes, check_image_count

MEDIA_KEYS = ("multi_modal_data", "mm_processor_kwargs", "multi_modal_uuids")
NO_UUIDS = "leave it out; the worker knows an image by its contents"
# For each type of an image part, the keys that may hold the image: OpenAI's, vLLM's and transformers'.
_IMAGE_KEYS = {"image_url": ("image_url",), "image_pil": ("image_pil",), "image": ("image", "url", "path")}


def images_of_prompt(prompt: Mapping[str, Any]) -> list[Any]:
    if prompt.get("multi_modal_uuids") is not None:
        raise RequestError(f"multi_modal_uuids is not supported: {NO_UUIDS}")
    if (data := prompt.get("multi_modal_data")) is None:
        return []
    if not isinstance(data, Mapping):
        raise RequestError(f'multi_modal_data must be a dict such as {{"image": [...]}}, not {type(data).__name__}')
    if other := next((name for name in data if name != "image"), None):
        raise RequestError(f"multi_modal_data has {other!r:.40}, which is not supported; it may have only 'image'")
    if (images := data.get("image")) is None:
        return []
    return list(images) if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4 else [images]


def write_parts(parts: Sequence[Any], message: ChatMessage) -> list[Any]:
    """Writes a message's content, and returns the images in it."""
    images = []
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind == "text":
            message.parts.add(text=part.get("text", ""))
        elif kind in _IMAGE_KEYS:
            message.parts.add(image=True)
            images.append(_image_of_part(part))
        else:
            raise ValueError(f"content has a part of the type {kind!r:.60}; only text and image_url are supported")
    if not images:  # Older workers know no parts.
        message.content = "\n".join(part.text for part in message.parts)
        message.ClearField("parts")
    return images


def write_images(sources: Sequence[Any], options: Mapping[str, Any] | None, request: GenerateRequest) -> None:
    if options:
        try:
            request.mm_processor_kwargs_json = json.dumps(dict(options))
        except (TypeError, ValueError) as error:
            raise RequestError(f"mm_processor_kwargs is not valid: {error}") from None
    check_image_count(len(sources))
    images = []
    for index, source in enumerate(sources):
        with blaming_image(index):
            images.append(read_source(source))
        check_image_bytes(len(each) for each in images if isinstance(each, bytes))
    # Pixels are sent as they are if they fit, since compressing them takes longer than all that follows.
    compress = (
        sum(len(each) if isinstance(each, bytes) else 3 * each.width * each.height for each in images)
        >= MAX_IMAGE_BYTES - 1024
    )
    for image in images:
        if isinstance(image, bytes):
            request.images.add(file=image)
        elif compress:
            request.images.add(file=_as_png(image))
        else:
            request.images.add(rgb=image.tobytes(), width=image.width)


def _image_of_part(part: Mapping[str, Any]) -> Any:
    if part.get("uuid") is not None:
        raise ValueError(f"an image's uuid is not supported: {NO_UUIDS}")
    image = next((part[key] for key in _IMAGE_KEYS[part["type"]] if part.get(key) is not None), None)
    if isinstance(image, Mapping):
        if (detail := image.get("detail")) not in (None, "auto", "high"):
            raise ValueError(
                f"an image's detail must be auto or high, not {detail!r:.40}; set a smaller size in mm_processor_kwargs"
            )
        image = image.get("url")
    if image is None:
        raise ValueError(f"a part of the type {part['type']!r} has no image")
    return image


def _as_png(image: Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
