"""A client's end of the data path: the two pipes, and the bookkeeping that the worker expects."""

from collections.abc import Iterable, Iterator

import zmq

from tailrace_rpc.internal.v1.frames_pb2 import RequestFrame, ResultFrame
from tailrace_rpc.limits import PAGE_BYTES
from tailrace_rpc.pipes import AttachmentKeys, Receiver, Sender
from tailrace_rpc.v1.inference_pb2 import GenerateRequest


class Link:
    """One thread receives. The other methods are called under one lock, or from one thread."""

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        results: Receiver,
        request_address: str,
        keys: AttachmentKeys,
    ) -> None:
        self.results = results.expect(keys.results)
        self._requests = Sender(context, request_address, keys.requests)
        self._next = RequestFrame()
        self._next_bytes = 0
        self._unacknowledged_bytes = 0
        self._last_request_id = 0

    def submit(self, request_id: int, request: GenerateRequest) -> None:
        """Adds a request to the next frame. Ids must rise."""
        self._last_request_id = request_id
        self._next.submissions.add(request_id=request_id, request=request)
        self._next_bytes += request.ByteSize()
        if self._next_bytes > PAGE_BYTES:
            self.flush()

    def settle(self, request_id: int, *, knows_regions: bool) -> None:
        (self._next.settled if knows_regions else self._next.abandoned).append(request_id)

    def release(self, offsets: Iterable[int]) -> None:
        self._next.released.extend(offsets)

    @property
    def due(self) -> bool:
        """Whether the worker is waiting for something that the next frame would tell it."""
        frame = self._next
        return bool(frame.settled or frame.abandoned or frame.released) or self._unacknowledged_bytes > 1 << 16

    def flush(self, *, probe: bool = False) -> bool:
        """Sends what has gathered. False when the worker's end has gone."""
        frame, self._next = self._next, RequestFrame()
        self._next_bytes = self._unacknowledged_bytes = 0
        frame.last_request_id = self._last_request_id
        frame.probe = probe
        frame.acknowledged.update(self.results.checker.counters.copy())
        return self._requests.send(frame.SerializeToString())

    def receive(self, most: int = 64) -> Iterator[tuple[int, bool, ResultFrame]]:
        """Waiting frames, each with its sender and whether frames of that sender were lost before it."""
        while most and (frame := self.results.receive()):
            most -= 1
            self._unacknowledged_bytes += len(frame.payload)
            yield frame.sender, frame.after_gap, ResultFrame.FromString(frame.payload)

    def close(self) -> None:
        self._requests.close()
        self.results.close()
