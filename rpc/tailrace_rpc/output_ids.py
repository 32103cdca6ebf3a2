"""Frames name each of a request's `n` outputs by one number: the request's id, with the index in the low bits."""

from tailrace_rpc.limits import INDEX_BITS

_INDEX_MASK = (1 << INDEX_BITS) - 1


def make_output_id(request_id: int, index: int) -> int:
    return request_id << INDEX_BITS | index


def request_id_of(output_id: int) -> int:
    return output_id >> INDEX_BITS


def index_of(output_id: int) -> int:
    return output_id & _INDEX_MASK
