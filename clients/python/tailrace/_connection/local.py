"""The same-host transport: requests and results over zmq, logits in shared memory."""

import secrets
from collections.abc import Callable, Sequence

from tailrace._connection.aborts import AbortSender
from tailrace._connection.edits import LogitsEditor
from tailrace._result_parts.ledger import AttachmentLedger
from tailrace_rpc.control.channel import Channel
from tailrace_rpc.datapath.client import DataPathClient
from tailrace_rpc.datapath.ledger import RequestState
from tailrace_rpc.datapath.pipes import FRAME_VERSION, AttachmentKeys, Receiver, new_context
from tailrace_rpc.trace import Tracer
from tailrace_rpc.v1.control_pb2 import Attached, DataPathOffer
from tailrace_rpc.v1.inference_pb2 import GenerateRequest
from tailrace_shm import ArenaReader, take_descriptor


class LocalTransport:
    """Set up in two steps: send `offer` in the Attach call, then call `open` with the worker's answer."""

    name = "zmq"

    def __init__(
        self, channel: Channel, ledger: AttachmentLedger, aborts: AbortSender, on_broken: Callable[[str], None]
    ) -> None:
        self._channel = channel
        self._ledger = ledger
        self._aborts = aborts
        self._on_broken = on_broken
        self._context = new_context()
        self._results = Receiver(self._context)
        self._datapath: DataPathClient | None = None
        self.offer = DataPathOffer(
            frame_version=FRAME_VERSION, result_address=self._results.address, nonce=secrets.token_bytes(16)
        )

    def open(self, attached: Attached) -> bool:
        """Maps the arena and connects the pipes. Returns False if the worker is on another host."""
        keys = AttachmentKeys.derive(self._channel.key, attached.attachment_id, self.offer.nonce)
        if (descriptor := take_descriptor(attached.arena_address, keys.arena)) is None:
            return False
        self._aborts.attachment_id = attached.attachment_id
        arena, tracer = ArenaReader(descriptor), Tracer(attached.info.tracing)
        uploads = arena.open_uploads(attached.upload_offset)
        self._datapath = DataPathClient(
            self._ledger, self._results, attached.request_address, keys, arena, uploads, self._on_broken, tracer
        )
        self._editor = LogitsEditor(self._ledger, self._datapath)
        return True

    def submit(self, requests: Sequence[tuple[RequestState, GenerateRequest]]) -> None:
        assert self._datapath
        self._datapath.submit(requests)

    def abort(self, states: list[RequestState]) -> None:
        for state in states:
            self._aborts.abort(state.id)

    def tick(self) -> None:
        assert self._datapath
        self._datapath.tick()

    def close(self) -> None:
        if self._datapath:
            self._datapath.close()
            self._editor.close()
        self._context.destroy(linger=0)
