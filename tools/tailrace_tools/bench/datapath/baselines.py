"""The baselines of `tailrace bench transport`: common ways to move logits and tokens between two processes.

They use pickle and torch.load, as the designs that they imitate do. That is safe here: the socket is in a
folder that no other user can enter, and connects this process only to its own child.
"""

import contextlib
import io
import mmap
import pickle
import queue
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import torch
import zmq

from tailrace_rpc.host.process import Child, Parent
from tailrace_tools.bench.datapath.handover import seconds_since_stamp, stamped_logits
from tailrace_tools.bench.null_engine import VOCAB_SIZE


@dataclass
class Response:
    request_id: int
    token_ids: list[int]
    finish_reason: str | None
    is_final: bool


class Baselines:
    """The consumer's side. Each method sends a command to the producer, a child process, and receives the result.

    The methods that take `rows` hand over that many rows of logits, and return the seconds that it took.
    """

    def __init__(self, socket: zmq.Socket[bytes], pid: int) -> None:
        self._socket = socket
        self.pid = pid

    def copy(self, rows: int) -> float:
        """One `Tensor.copy_` within the producer, into pages that it has touched before."""
        self._socket.send_json(["copy", rows])
        return float(self._socket.recv())

    def cold_copy(self, rows: int) -> float:
        """Like `copy`, but into new pages, so the time includes their page faults."""
        self._socket.send_json(["cold_copy", rows])
        return float(self._socket.recv())

    def segment(self, rows: int) -> float:
        """`torch.save` into a new shared-memory segment, and `torch.load` out of it."""
        self._socket.send_json(["segment", rows])
        segment = SharedMemory(self._socket.recv_string())
        assert segment.buf is not None
        logits = torch.load(io.BytesIO(segment.buf), weights_only=True)
        segment.close()
        segment.unlink()
        return seconds_since_stamp(logits)

    def frames(self, rows: int) -> float:
        """The tensor's raw bytes as one zmq message, with zmq's zero-copy option at both ends."""
        self._socket.send_json(["frames", rows])
        frame = self._socket.recv(copy=False)
        return seconds_since_stamp(torch.frombuffer(frame.buffer, dtype=torch.float32).view(rows, VOCAB_SIZE))

    def tokens(self, requests: int, steps: int) -> list[list[int]]:
        """Each step's responses as one pickled list, which a thread sorts into a queue for each request."""
        queues: list[queue.Queue[Response]] = [queue.Queue() for _ in range(requests)]

        def dispatch() -> None:
            self._socket.send_json(["tokens", requests, steps])
            for _ in range(steps):
                for response in pickle.loads(self._socket.recv()):
                    queues[response.request_id].put(response)

        thread = threading.Thread(target=dispatch)
        thread.start()
        outputs = [[token for _ in range(steps) for token in inbox.get(timeout=60).token_ids] for inbox in queues]
        thread.join()
        return outputs


@contextlib.contextmanager
def start_baselines() -> Iterator[Baselines]:
    with tempfile.TemporaryDirectory() as folder, zmq.Context() as context, context.socket(zmq.PAIR) as socket:
        socket.linger = 0
        socket.rcvtimeo = socket.sndtimeo = 120_000
        socket.bind(f"ipc://{folder}/pipe")
        child = Child(__name__)
        try:
            child.tell(f"ipc://{folder}/pipe".encode())
            yield Baselines(socket, child.pid)
        finally:
            child.stop(1)


def _produce(socket: zmq.Socket[bytes]) -> None:
    # Pickle must find the class under the name that the consumer knows, not under __main__.
    from tailrace_tools.bench.datapath.baselines import Response

    warm: dict[int, torch.Tensor] = {}
    while True:
        command: Any = socket.recv_json()
        match command:
            case ["copy" | "cold_copy" as kind, rows]:
                if kind == "cold_copy" or rows not in warm:
                    fresh = mmap.mmap(-1, rows * VOCAB_SIZE * 4, mmap.MAP_PRIVATE)
                    warm[rows] = torch.frombuffer(fresh, dtype=torch.float32).view(rows, VOCAB_SIZE)
                socket.send_string(str(seconds_since_stamp(warm[rows].copy_(stamped_logits(rows)))))
            case ["segment", rows]:
                saved = io.BytesIO()
                torch.save(stamped_logits(rows), saved)
                segment = SharedMemory(create=True, size=saved.tell())
                assert segment.buf is not None
                segment.buf[:] = saved.getbuffer()
                segment.close()
                resource_tracker.unregister(f"/{segment.name}", "shared_memory")  # The consumer removes it.
                socket.send_string(segment.name)
            case ["frames", rows]:
                socket.send(stamped_logits(rows).numpy().data, copy=False)
            case ["tokens", requests, steps]:
                for step in range(steps):
                    reason = "length" if step == steps - 1 else None
                    responses = [Response(number, [step], reason, bool(reason)) for number in range(requests)]
                    socket.send(pickle.dumps(responses, pickle.HIGHEST_PROTOCOL))


if __name__ == "__main__":
    _pipe = zmq.Context().socket(zmq.PAIR)
    _pipe.connect(Parent().message.decode())
    _produce(_pipe)
