"""What the worker and its callers share for weight updates, pauses and sleep."""

from tailrace_rpc.auth.keys import Key, hkdf
from tailrace_rpc.v1 import control_pb2 as pb

PAUSE_MODES = {"wait": pb.PAUSE_MODE_WAIT, "abort": pb.PAUSE_MODE_ABORT, "keep": pb.PAUSE_MODE_KEEP}
MAX_WEIGHT_VERSION = 2**63 - 1
STAGING_ALIGNMENT = 64  # Of each tensor in shared memory, in bytes: a cache line.


def staging_key(key: Key, staging_id: str) -> bytes:
    """What the two sides prove to each other, as the descriptor of a staging's shared memory is handed over."""
    return hkdf(key.derive(["admin"]).signing_key(), f"tailrace/v1/staging/{staging_id}")
