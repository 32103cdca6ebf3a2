"""The bytes of an `Image` message, which may travel apart from it, and `data:` URLs."""

import binascii
import contextlib
import re
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

from tailrace_rpc.errors import RequestError
from tailrace_rpc.v1.inference_pb2 import Image

_DATA_URL_HEAD = re.compile(rb"data:[^,]{0,256};base64,", re.IGNORECASE)


def payload_of(image: Image) -> bytes:
    """The bytes of whichever source the image has."""
    source = image.WhichOneof("source")
    if source == "data_url":
        return image.data_url.encode()
    return image.rgb if source == "rgb" else image.file


def drop_payload(image: Image) -> None:
    """Empties the image's source, which stays set."""
    if source := image.WhichOneof("source"):
        setattr(image, source, b"")


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def decode_data_url(url: bytes) -> bytes:
    """The media type is not used, since it is often wrong. The contents tell the format."""
    if not (head := _DATA_URL_HEAD.match(url)):
        raise ValueError("it must be a data: URL of the form data:image/png;base64,...")
    try:
        return binascii.a2b_base64(unquote_to_bytes(url[head.end() :]).translate(None, b" \t\r\n"), strict_mode=True)
    except binascii.Error as error:
        raise ValueError(f"its data: URL is not valid base64 ({error})") from None


@contextlib.contextmanager
def blaming_image(index: int) -> Iterator[None]:
    """Turns a ValueError into a request's error that says which image it is about."""
    try:
        yield
    except ValueError as error:
        raise RequestError(f"image {index} is not valid: {error}") from None
