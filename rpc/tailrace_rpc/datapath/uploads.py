"""Moves a request's images to shared memory, so that its frame stays small and the engine loop never copies them."""

import copy
from functools import partial
from typing import Protocol

from tailrace_rpc.datapath.ledger import RequestState
from tailrace_rpc.images.payloads import drop_payload, payload_of
from tailrace_rpc.internal.v1.frames_pb2 import Upload
from tailrace_rpc.v1.inference_pb2 import GenerateRequest


class UploadSpace(Protocol):
    """`tailrace_shm.UploadWriter`. This package does not import that one."""

    def write(self, data: bytes) -> int | None: ...
    def free(self, offset: int, size: int) -> None: ...


def upload_images(
    space: UploadSpace, state: RequestState, request: GenerateRequest
) -> tuple[GenerateRequest, list[Upload]]:
    """Returns a copy of the request without its images' bytes, and where those are until the request ends.

    If the space is full, the list is short, and the worker refuses the request as it does any that finds no room.
    """
    uploads = []
    for image in request.images:
        if (offset := space.write(payload := payload_of(image))) is None:
            break
        state.on_done.append(partial(space.free, offset, len(payload)))
        uploads.append(Upload(offset=offset, size=len(payload)))
    request = copy.deepcopy(request)
    for image in request.images:
        drop_payload(image)
    return request, uploads
