"""Reads an image as upright RGB pixels. Whatever is wrong with it is a ValueError.

Opening reads only the header, so an image that is too large is refused before it takes any memory.
"""

import contextlib
import io
import struct
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from tailrace_rpc.errors import describe
from tailrace_rpc.images.payloads import decode_data_url
from tailrace_rpc.limits import MAX_ASPECT_RATIO, MAX_IMAGE_PIXELS
from tailrace_rpc.v1 import inference_pb2 as pb

# Of Pillow's other readers, some decode in Python, and one starts another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
_UPRIGHT_BY = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_message(message: pb.Image, payload: bytes) -> Image.Image:
    source, width = message.WhichOneof("source"), message.width
    if source == "rgb":
        if not width or len(payload) % (3 * width):
            raise ValueError(f"its {len(payload)} bytes of rgb are not whole rows of {width} pixels")
        size = width, len(payload) // (3 * width)
        check_size(*size)
        return Image.frombytes("RGB", size, payload)
    if width or not source:
        raise ValueError("it needs a file, a data_url, or rgb with a width")
    return open_file(decode_data_url(payload) if source == "data_url" else payload)


def open_file(contents: bytes) -> Image.Image:
    with _reading():
        image = Image.open(io.BytesIO(contents), formats=_FORMATS)
    check_size(*image.size)
    with _reading():
        # The further frames of a camera's JPEG file are previews or depth maps.
        is_animated = image.format != "MPO" and getattr(image, "is_animated", False)
    if is_animated:
        raise ValueError("it is animated, and video is not supported; send one frame")
    return image


def check_size(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise ValueError(f"it has {width} by {height} pixels; max_image_pixels is {MAX_IMAGE_PIXELS}")
    if not 0 < max(width, height) <= MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(
            f"it has {width} by {height} pixels; one side may be at most {MAX_ASPECT_RATIO} times the other"
        )


def to_rgb(image: Image.Image) -> Image.Image:
    """A new image, as a viewer would show this one on a white page."""
    if image.mode in ("I", "F"):
        raise ValueError(f"its mode {image.mode} does not say which value is white; convert it to L, I;16 or RGB")
    with _reading():
        image = _turn_upright(image)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255 rather than scale.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def _turn_upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` also writes the metadata anew, and so fails on an odd value in any of its tags."""
    image.load()
    try:
        turn = _UPRIGHT_BY.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # Viewers ignore metadata that they cannot read.
        turn = None
    return image.copy() if turn is None else image.transpose(turn)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ValueError(
            "it is not a JPEG, PNG, WebP or GIF file; convert it to one of those (video and audio are not supported)"
        ) from None
    except Image.DecompressionBombError:
        raise ValueError(f"it has too many pixels; max_image_pixels is {MAX_IMAGE_PIXELS}") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise many kinds.
        raise ValueError(f"its file is truncated or damaged ({describe(error)})") from None
