"""How outputs are numbered.

A client knows an output by its *output id*: the request's id, then the output's index in the low bits. The
engine serves many clients, so its *sequence id* has the client's number above the output id.
"""

from tailrace_rpc.limits import INDEX_BITS, MAX_N, REQUEST_BITS

_OUTPUT_ID_BITS = REQUEST_BITS + INDEX_BITS
_OUTPUT_ID_MASK = (1 << _OUTPUT_ID_BITS) - 1


def make_output_id(request_id: int, index: int) -> int:
    return request_id << INDEX_BITS | index


def make_sequence_id(client_number: int, output_id: int) -> int:
    return client_number << _OUTPUT_ID_BITS | output_id


def client_number_of(sequence_id: int) -> int:
    return sequence_id >> _OUTPUT_ID_BITS


def output_id_of(sequence_id: int) -> int:
    return sequence_id & _OUTPUT_ID_MASK


def request_id_of(sequence_id: int) -> int:
    return output_id_of(sequence_id) >> INDEX_BITS


def index_of(sequence_id: int) -> int:
    return sequence_id % MAX_N
