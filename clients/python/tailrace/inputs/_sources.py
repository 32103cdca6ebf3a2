"""Reads the forms in which a caller gives an image. Whatever is wrong with one is a ValueError.

Paths and URLs are read here, in the caller's process, and never by the worker.
"""

import http.client
import os
import time
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tailrace_rpc.images.payloads import decode_data_url, is_data_url
from tailrace_rpc.images.reading import check_size, to_rgb
from tailrace_rpc.limits import MAX_IMAGE_BYTES

FETCH_SECONDS = 30.0
_CHANNELS = (1, 3, 4)


def read_source(source: Any) -> bytes | Image.Image:
    """Returns a file's contents, which the worker will decode, or else RGB pixels."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str) and is_data_url(source):
        return decode_data_url(source.encode())
    if isinstance(source, str | os.PathLike):
        return _read_location(os.fspath(source))
    if not isinstance(source, Image.Image):
        if not hasattr(source, "shape"):
            raise ValueError(
                f"it must be a PIL image, a tensor, an array, bytes, a path or a URL, not {type(source).__name__}"
            )
        source = _from_array(source)
    check_size(*source.size)
    return to_rgb(source)


def _read_location(location: str) -> bytes:
    try:
        if location.lower().startswith(("http://", "https://")):
            contents = _fetch(location)
        else:
            path = urllib.request.url2pathname(location[7:]) if location.startswith("file://") else location
            with Path(path).expanduser().open("rb") as file:
                contents = file.read(MAX_IMAGE_BYTES + 1)
    except (OSError, http.client.HTTPException) as error:
        raise ValueError(f"cannot read {location:.200}: {getattr(error, 'strerror', None) or error}") from None
    if len(contents) > MAX_IMAGE_BYTES:
        raise ValueError(f"{location:.200} is too large; max_image_bytes is {MAX_IMAGE_BYTES}")
    return contents


def _fetch(url: str) -> bytes:
    """It stops soon after the limit on an image's bytes."""
    deadline, contents = time.monotonic() + FETCH_SECONDS, bytearray()
    request = urllib.request.Request(url, headers={"User-Agent": "tailrace"})  # Many hosts refuse urllib's own.
    with urllib.request.urlopen(request, timeout=FETCH_SECONDS) as response:
        while len(contents) <= MAX_IMAGE_BYTES and (piece := response.read1(1 << 20)):
            contents += piece
            if time.monotonic() > deadline:
                raise TimeoutError("timed out")
    return bytes(contents)


def _from_array(given: Any) -> Image.Image:
    """Where the shape allows both, a tensor has its channels first and an array has them last."""
    is_tensor = hasattr(given, "detach")
    if is_tensor:
        given = (given.float() if given.is_floating_point() else given).detach().cpu()
    array = np.asarray(given.numpy() if is_tensor else given)
    if array.ndim == 3 and array.shape[0] in _CHANNELS and (is_tensor or array.shape[2] not in _CHANNELS):
        array = array.transpose(1, 2, 0)
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)):
        raise ValueError(f"its shape {tuple(given.shape)} is not a height and a width, with 1, 3 or 4 channels")
    if array.dtype.kind == "f" and 0 <= array.min() <= array.max() <= 1:
        array = np.rint(array.astype(np.float32, copy=False) * 255).astype(np.uint8)
    if array.dtype != np.uint8:
        found = f"{array.dtype}, from {array.min()} to {array.max()}"
        raise ValueError(f"its values must be uint8, or floats from 0 to 1; they are {found}")
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
