"""Puts the tensors of an update where the worker can read them: in shared memory, or over the data plane."""

import contextlib
import mmap
import os
from collections.abc import Callable, Hashable, Iterable, Iterator

from grpc import StatusCode

from tailrace._connection.proxy import Proxy
from tailrace._training.tensors import Weight
from tailrace_rpc.control import methods
from tailrace_rpc.errors import RequestError
from tailrace_rpc.training import STAGING_ALIGNMENT, staging_key
from tailrace_rpc.v1.control_pb2 import StagedWeights, StageWeightsRequest, StageWeightsResponse
from tailrace_shm import take_descriptor


class Stager:
    """Thread-safe: the worker gives an area of shared memory to one staging at a time, and frees its pages."""

    def __init__(self) -> None:
        self._mapped: tuple[str, mmap.mmap] | None = None  # The last update's area, with its id.

    @contextlib.contextmanager
    def stage(self, proxy: Proxy, weights: Iterable[Weight]) -> Iterator[StagedWeights]:
        """The worker keeps the tensors while the context lasts."""
        stream = proxy.channel.stream(methods.STAGE_WEIGHTS, StageWeightsRequest(attachment_id=proxy.attachment_id))
        try:
            try:
                staging = next(stream)
                staged = self._write(proxy, staging, weights) if staging.area_id else _send(proxy, staging, weights)
            except RequestError as error:
                proxy.raise_call_error(error)
            yield staged
        finally:
            stream.cancel()

    def _write(self, proxy: Proxy, staging: StageWeightsResponse, weights: Iterable[Weight]) -> StagedWeights:
        mapped = self._mapped
        if mapped is None or mapped[0] != staging.area_id:
            mapped = self._mapped = (staging.area_id, _map(proxy, staging))
            if self._unmap not in proxy.on_closed:
                proxy.on_closed.append(self._unmap)
        return _place(staging, weights, lambda weight, offset: weight.copy_to(mapped[1], offset))

    def _unmap(self) -> None:
        """Once the worker has exited, only this mapping keeps the pages in memory."""
        self._mapped = None


def _map(proxy: Proxy, staging: StageWeightsResponse) -> mmap.mmap:
    descriptor = take_descriptor(staging.area_address, staging_key(proxy.channel.key, staging.staging_id))
    if descriptor is None:
        raise RequestError("the worker has closed the staging for the weights", StatusCode.UNAVAILABLE)
    try:
        return mmap.mmap(descriptor, 0)
    finally:
        os.close(descriptor)


def _send(proxy: Proxy, staging: StageWeightsResponse, weights: Iterable[Weight]) -> StagedWeights:
    from tailrace_executor.transfer.sender import Sender  # Only a caller on another host needs the data plane.

    with contextlib.closing(Sender(proxy.channel, staging)) as sender:
        return _place(staging, weights, lambda weight, offset: sender.put(str(offset), weight.as_bytes()))


def _place(
    staging: StageWeightsResponse, weights: Iterable[Weight], put: Callable[[Weight, int], None]
) -> StagedWeights:
    """Lays the tensors end to end, and calls `put` once for each distinct one, with its offset."""
    staged, end = StagedWeights(staging_id=staging.staging_id), 0
    offsets: dict[Hashable, int] = {}
    for weight in weights:
        size = weight.values.nbytes
        if weight.identity not in offsets:
            if end + size > staging.max_bytes:
                raise RequestError(
                    f"the worker has room to stage {staging.max_bytes >> 20} MiB, and the weights up to {weight.name} "
                    "need more; pause generation, and update them in parts",
                    StatusCode.RESOURCE_EXHAUSTED,
                )
            put(weight, end)
            offsets[weight.identity] = end
            end += size + -size % STAGING_ALIGNMENT
        shape, offset = weight.values.shape, offsets[weight.identity]
        staged.tensors.add(name=weight.name, dtype=weight.dtype, shape=shape, size=size, place=offset)
    return staged
