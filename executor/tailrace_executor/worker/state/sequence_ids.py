"""An output id is unique only within one client, so the engine's *sequence id* has the client's number above it.

The output's index is still in the lowest bits, so `output_ids.index_of` works on a sequence id too.
"""

from tailrace_rpc.limits import INDEX_BITS, REQUEST_BITS

_OUTPUT_ID_BITS = REQUEST_BITS + INDEX_BITS
_OUTPUT_ID_MASK = (1 << _OUTPUT_ID_BITS) - 1


def make_sequence_id(client_number: int, output_id: int) -> int:
    return client_number << _OUTPUT_ID_BITS | output_id


def client_number_of(sequence_id: int) -> int:
    return sequence_id >> _OUTPUT_ID_BITS


def output_id_of(sequence_id: int) -> int:
    return sequence_id & _OUTPUT_ID_MASK
