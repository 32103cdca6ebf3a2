"""Fixed limits, and the layout of output ids. Settable limits are fields of WorkerConfig."""

MAX_REQUEST_BYTES = 4 << 20  # Without the request's images.
MAX_IMAGES = 64
MAX_IMAGE_BYTES = 64 << 20  # Of all of a request's images.
MAX_IMAGE_PIXELS = 1 << 26  # Of one image: 8192 by 8192.
MAX_REQUEST_PIXELS = 4 * MAX_IMAGE_PIXELS
MAX_ASPECT_RATIO = 200  # A processor that scales up an image's short side would make a thinner one enormous.
MAX_STOP_STRINGS = 64
MAX_STOP_BYTES = 1024
MAX_BAD_STRINGS = 1024
MAX_GRAMMAR_BYTES = 256 << 10
MAX_NGRAM_SIZE = 256
MAX_BEAM_WIDTH = 64
MAX_LOGPROBS = 256
MAX_TENANT_BYTES = 256
MAX_FRAME_BYTES = 64 << 20
# Replies stay well below gRPC's default receive limit of 4 MiB.
PAGE_BYTES = 1 << 20

# The widths of the two parts of an output id. See output_ids.py.
INDEX_BITS = 8
MAX_N = 1 << INDEX_BITS
REQUEST_BITS = 40

ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}  # The types that logits can have.

HUB_NAME = r"\w[\w.-]*/\w[\w.-]*"  # Matches a Hugging Face Hub name, "owner/repository".

MAX_WAIT_SECONDS = 3600  # The longest long poll, watch interval, or single wait of the engine loop.


def heartbeat_period(stall_timeout: float) -> float:
    return min(1.0, stall_timeout / 4)
