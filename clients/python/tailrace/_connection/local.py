"""The same-host transport: requests and results over zmq, logits in shared memory."""

import logging
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import grpc

from tailrace_rpc.control import methods
from tailrace_rpc.control.channel import CALL_SECONDS, Channel
from tailrace_rpc.datapath.client import DataPathClient
from tailrace_rpc.datapath.ledger import Ledger, RequestState
from tailrace_rpc.datapath.pipes import FRAME_VERSION, AttachmentKeys, Receiver, new_context
from tailrace_rpc.trace import Tracer
from tailrace_rpc.v1.control_pb2 import AbortRequest, Attached, DataPathOffer
from tailrace_rpc.v1.inference_pb2 import GenerateRequest
from tailrace_shm import ArenaReader, take_descriptor

logger = logging.getLogger("tailrace.client")


class LocalTransport:
    """Set up in two steps: send `offer` in the Attach call, then call `open` with the worker's answer."""

    name = "zmq"

    def __init__(self, channel: Channel, ledger: Ledger, on_broken: Callable[[str], None]) -> None:
        self._channel = channel
        self._ledger = ledger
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
        self._attachment_id = attached.attachment_id
        arena, tracer = ArenaReader(descriptor), Tracer(attached.info.tracing)
        self._datapath = DataPathClient(
            self._ledger, self._results, attached.request_address, keys, arena, self._on_broken, tracer
        )
        return True

    def submit(self, requests: Sequence[tuple[RequestState, GenerateRequest]]) -> None:
        assert self._datapath
        self._datapath.submit(requests)

    def abort(self, states: list[RequestState]) -> None:
        request = AbortRequest(attachment_id=self._attachment_id, request_ids=[state.id for state in states])
        call = self._channel.start(methods.ABORT, request, CALL_SECONDS)
        call.add_done_callback(partial(self._abort_answered, states))

    def _abort_answered(self, states: list[RequestState], call: "grpc.Future[Any]") -> None:
        if not call.cancelled() and call.exception() and not self._ledger.death_reason:
            logger.warning("an abort did not reach the worker: %s", call.exception())
            for state in states:
                state.aborted = False  # So that it can be tried again.

    def tick(self) -> None:
        assert self._datapath
        self._datapath.tick()

    def close(self) -> None:
        if self._datapath:
            self._datapath.close()
        self._context.destroy(linger=0)
