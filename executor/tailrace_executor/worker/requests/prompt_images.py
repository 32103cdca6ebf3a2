"""Puts a request's images into its prompt: first their tokens into the text, and then their positions into the plan."""

from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from grpc import StatusCode

from tailrace_executor.engine import Capability, PromptImage
from tailrace_executor.memory import format_bytes
from tailrace_executor.worker.loader import LoadedModel
from tailrace_rpc.errors import RequestError
from tailrace_rpc.v1.inference_pb2 import GenerateRequest

if TYPE_CHECKING:
    from tailrace_executor.images.processor import ProcessedImage


class PromptImages:
    """Any thread may pass it requests that have no images."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._processor = loaded.image_processor
        self._token_id = getattr(loaded.engine.info, "image_token_id", None)
        self._max_pixel_bytes = loaded.info.limits.max_pixel_bytes
        self._obstacle = loaded.image_processor_error
        if Capability.IMAGES not in loaded.capabilities:
            self._obstacle = f"its engine lacks the capability {Capability.IMAGES}"

    def read_options(self, request: GenerateRequest, given: dict[str, Any]) -> dict[str, Any]:
        """Checks that the worker can take the request's images, and returns the processor's arguments."""
        if not (request.images or given):
            return {}
        if not self._processor:
            what = "images" if request.images else "mm_processor_kwargs"
            raise RequestError(f"this worker takes no {what}: {self._obstacle}", StatusCode.FAILED_PRECONDITION)
        if request.images and request.HasField("prompt_token_ids"):
            raise RequestError("images do not combine with prompt_token_ids; send the prompt as text or as a chat")
        return self._processor.read_options(given)

    def expand(
        self,
        request: GenerateRequest,
        text: str,
        payloads: Sequence[bytes],
        options: dict[str, Any],
        token_limit: tuple[int, str],
    ) -> tuple[str, list["ProcessedImage"]]:
        """Replaces each placeholder with its image's tokens. It stops at the first image that cannot fit."""
        count = len(request.images)
        parts = sum(part.image for message in request.chat.messages for part in message.parts)
        if request.HasField("chat") and parts != count:
            raise RequestError(f"the chat has {parts} image parts, and the request has {count} images")
        if not self._processor or (request.HasField("chat") and not count):  # A chat may just mention a placeholder.
            return text, []
        placeholder = self._processor.placeholder
        if (places := text.count(placeholder)) != count:
            advice = f"; beside images, a message's text must not have {placeholder}" if parts else ""
            raise RequestError(
                f"the request has {count} images, and its prompt has {places} {placeholder} placeholders{advice}"
            )
        if not count:
            return text, []
        images: list[ProcessedImage] = []
        for image in self._processor.process(request.images, payloads, options, request.cache_salt):
            images.append(image)
            self._check_room(images, *token_limit)
        first, *rest = text.split(placeholder)
        return first + "".join(image.text + after for image, after in zip(images, rest, strict=True)), images

    def place(self, token_ids: list[int], images: list["ProcessedImage"]) -> tuple[PromptImage, ...]:
        if not images:
            return ()
        positions = [position for position, token in enumerate(token_ids) if token == self._token_id]
        if len(positions) != (needed := sum(image.tokens for image in images)):
            raise RequestError(f"the request's images take {needed} image tokens, and its prompt has {len(positions)}")
        rest = iter(positions)
        return tuple(
            PromptImage(digest=image.digest, positions=list(islice(rest, image.tokens)), inputs=image.inputs)
            for image in images
        )

    def _check_room(self, images: list["ProcessedImage"], most_tokens: int, limit_name: str) -> None:
        if (tokens := sum(image.tokens for image in images)) > most_tokens:
            raise RequestError(
                f"the prompt has {tokens} tokens or more for its images; {limit_name} allows {most_tokens}"
            )
        if (size := sum(image.nbytes for image in images)) > self._max_pixel_bytes:
            raise RequestError(
                f"the request's images take {format_bytes(size)} or more once processed; "
                f"max_pixel_bytes is {format_bytes(self._max_pixel_bytes)}",
                StatusCode.RESOURCE_EXHAUSTED,
            )
