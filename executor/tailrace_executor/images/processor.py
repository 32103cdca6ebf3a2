"""Turns an image into the model's inputs, and into the text that stands for it in a prompt.

Each image is processed alone, so the result can be kept for any later prompt that has the same image.
"""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from tailrace_executor.images.options import ProcessorOptions
from tailrace_rpc.errors import RequestError, describe
from tailrace_rpc.images.payloads import blaming_image
from tailrace_rpc.images.reading import open_message, to_rgb
from tailrace_rpc.limits import MAX_REQUEST_PIXELS
from tailrace_rpc.v1 import inference_pb2 as pb

_TEXT_OUTPUTS = {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "text_replacement_offsets"}
_MOST_KEPT = 1024  # For a tiny image, the arrays are the smaller part of what is kept.


@dataclass(frozen=True)
class ProcessedImage:
    digest: bytes
    inputs: dict[str, NDArray[Any]]
    text: str  # What replaces its placeholder.
    tokens: int  # How many of that text's tokens take an embedding of the image.

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.inputs.values())


class ImageProcessor:
    """Only one thread may call `process`."""

    def __init__(self, processor: Any, image_token_id: int, cache_bytes: int) -> None:
        self.placeholder: str = processor.image_token
        self.read_options = ProcessorOptions(processor.image_processor).read
        self._processor = processor
        self._token_id = image_token_id
        self._recent: OrderedDict[Hashable, ProcessedImage] = OrderedDict()  # The least recently used first.
        self._spare_bytes = cache_bytes

    def process(
        self, messages: Sequence[pb.Image], payloads: Sequence[bytes], options: dict[str, Any], salt: str
    ) -> Iterator[ProcessedImage]:
        """It checks every header before it decodes any file. Only requests with the same salt share results."""
        opened = _open_all(messages, payloads)
        settings = json.dumps(options, sort_keys=True)
        for index, (message, payload) in enumerate(zip(messages, payloads, strict=True)):
            key = _digest(f"{message.WhichOneof('source')} {message.width} {settings} {salt!r}", payload)
            image = opened.pop(0)  # Its pixels are freed before the next file is decoded.
            if key not in self._recent:
                with blaming_image(index):
                    self._recent[key] = self._run(to_rgb(image), options, settings)
                self._spare_bytes -= self._recent[key].nbytes
            self._recent.move_to_end(key)
            processed = self._recent[key]
            while self._spare_bytes < 0 or len(self._recent) > _MOST_KEPT:
                self._spare_bytes += self._recent.popitem(last=False)[1].nbytes
            yield processed

    def _run(self, image: Image, options: dict[str, Any], settings: str) -> ProcessedImage:
        try:
            outputs = self._processor(
                text=[self.placeholder],
                images=[image],
                return_tensors="np",
                return_text_replacement_offsets=True,
                **options,
            )
        except MemoryError:
            raise
        except Exception as error:  # Processors raise whatever they like.
            raise ValueError(f"the model's processor refused it ({describe(error)})") from None
        if not (tokens := int(np.count_nonzero(np.asarray(outputs["input_ids"]) == self._token_id))):
            raise ValueError("the model's processor gave it no tokens")
        inputs = {name: np.asarray(value) for name, value in outputs.items() if name not in _TEXT_OUTPUTS}
        if "pixel_attention_mask" in inputs:  # As int64, it is two thirds of the size of the pixels.
            inputs["pixel_attention_mask"] = inputs["pixel_attention_mask"].astype(bool)
        text = outputs["text_replacement_offsets"][0][0]["replacement"]
        return ProcessedImage(_digest(f"{image.size} {settings}", image.tobytes()), inputs, text, tokens)


def _open_all(messages: Sequence[pb.Image], payloads: Sequence[bytes]) -> list[Image]:
    opened = []
    for index, (message, payload) in enumerate(zip(messages, payloads, strict=True)):
        with blaming_image(index):
            opened.append(open_message(message, payload))
    if (pixels := sum(image.width * image.height for image in opened)) > MAX_REQUEST_PIXELS:
        raise RequestError(f"the request's images have {pixels} pixels; together they may have {MAX_REQUEST_PIXELS}")
    return opened


def _digest(line: str, data: bytes) -> bytes:
    digest = hashlib.sha256(line.encode() + b"\n")
    digest.update(data)
    return digest.digest()
