"""The images that a client has put in shared memory for a request."""

from collections.abc import Sequence

from grpc import StatusCode

from tailrace_rpc.errors import RequestError
from tailrace_rpc.images.payloads import blaming_image
from tailrace_rpc.internal.v1.frames_pb2 import Submission, Upload
from tailrace_rpc.queue_limits import BYTES_PER_TOKEN, QUEUE_IS_FULL, Load
from tailrace_rpc.wire import check_image_bytes, check_image_count
from tailrace_shm import UploadReader


def check_uploads(submission: Submission) -> Load:
    """Returns what they add to the request's load."""
    count, uploads = len(submission.request.images), submission.uploads
    check_image_count(max(count, len(uploads)))
    if len(uploads) != count:
        raise RequestError(f"{QUEUE_IS_FULL}: shared memory has no room for more images", StatusCode.RESOURCE_EXHAUSTED)
    check_image_bytes(sizes := [upload.size for upload in uploads])
    return Load(tokens=sum(sizes) // BYTES_PER_TOKEN)


def read_uploads(reader: UploadReader, uploads: Sequence[Upload]) -> list[bytes]:
    payloads = []
    for index, upload in enumerate(uploads):
        with blaming_image(index):
            payloads.append(reader.read(upload.offset, upload.size))
    return payloads
