"""One attached client, and its requests."""

import itertools
import secrets
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import zmq

from tailrace_executor.engine import EditableLogits, LogitsRows
from tailrace_executor.worker.state.accounts import Account
from tailrace_executor.worker.state.outbox import Outbox
from tailrace_executor.worker.state.plan import UNPLANNED, Plan, SequenceInputs
from tailrace_rpc.auth.keys import Key
from tailrace_rpc.datapath.pipes import AttachmentKeys, Receiver
from tailrace_rpc.host.descriptors import check_descriptors
from tailrace_rpc.queue_limits import Load
from tailrace_shm import ArenaWriter, StagingArea

_client_numbers = itertools.count()


@dataclass(eq=False, slots=True)
class Request:
    """Lives from its arrival until the client settles it, by confirming that it has seen the request's end."""

    id: int
    client: "Attachment"
    account: Account
    load: Load  # What it counts against the limits on queued work.
    outbox: Outbox  # All its results go through this one, so they stay in order.
    arrived: float
    unstarted: int  # How many of its outputs have neither reached the engine nor ended. They are the last ones.
    # Nobody reads its tokens before it ends, so they can wait in the outbox until some other result is sent.
    defers_tokens: bool
    is_aborted: bool
    planning: Future[Plan] | None = None  # Set while a planning thread has it.
    # Even if it is aborted, its custom post-processor must be called or its ticket released, which takes its plan.
    needs_plan_to_end: bool = False
    plan: Plan = field(default_factory=lambda: UNPLANNED)
    inputs: SequenceInputs | None = None  # Set from when its first output reaches the engine until its last does.
    running: set[int] = field(default_factory=set)  # The ids of its sequences that are in the engine.
    regions: list[tuple[int, LogitsRows]] = field(default_factory=list)  # The offset and rows of each region.
    context_logits: LogitsRows | None = None
    generation_logits: list[LogitsRows] = field(default_factory=list)  # One for each output, or none.
    context_hidden_states: LogitsRows | None = None
    generation_hidden_states: list[LogitsRows] = field(default_factory=list)  # One for each output, or none.
    prompt_logprobs: list[LogitsRows] = field(default_factory=list)  # One for each output, or none.
    editable_logits: list[EditableLogits] = field(default_factory=list)  # One for each output, or none.
    started: float = 0.0  # When the engine first scheduled one of its sequences, on the clock of `arrived`.
    prefilled: bool = False  # The client has been told that the prompt is computed.
    is_held: bool = False  # It is planned, and waits for a pause to end.
    lease_id: str = ""  # Set once a context-only request has finished.
    pixel_bytes: int = 0  # What it counts against `max_pixel_bytes`.

    def hold_pixels(self, size: int) -> None:
        """Sets `pixel_bytes`, and keeps the accounts' sums in step."""
        self.account.pixel_bytes += size - self.pixel_bytes
        self.account.book.pixel_bytes += size - self.pixel_bytes
        self.pixel_bytes = size

    def drop_images(self) -> None:
        """For a request that has ended. Its client may be slow to settle it, and others wait for the room."""
        if self.pixel_bytes or self.plan.images:
            self.hold_pixels(0)
            self.plan.images = ()

    @property
    def is_unfinished(self) -> bool:
        return bool(self.running or self.unstarted)

    @property
    def next_index(self) -> int:
        """The index of its first output that has not started."""
        return self.load.outputs - self.unstarted


class Attachment:
    """A client's request pipe, arena and requests.

    The gRPC thread makes it. From `EngineLoop.attach` on, only the engine loop touches it.
    """

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], key: Key, result_address: str, nonce: bytes) -> None:
        check_descriptors("the worker")
        self.number = next(_client_numbers)
        self.id = secrets.token_hex(16)  # Unguessable, since whoever knows it can abort the client's requests.
        self.keys = AttachmentKeys.derive(key, self.id, nonce)
        self.result_address = result_address
        self.pipe = Receiver(context).expect(self.keys.requests)
        try:
            self.arena = ArenaWriter(takes_uploads=True)
        except OSError:
            self.pipe.close()
            raise
        self.staging_area: StagingArea | None = None  # Kept from its last weight update, for its next.
        self.is_admin = False
        # The Inference service's own attachment, which carries all Generate calls. For this one, admin rights and
        # `max_unread_bytes` apply to each call, and each connection has an account of its own.
        self.is_gateway = False
        self.outboxes: list[Outbox] = []  # One for each postprocessor, once the client is attached.
        self.requests: dict[int, Request] = {}  # Every request that the client has not settled.
        self.inbox: deque[Callable[[], None]] = deque()  # What is left to do for the requests that it has sent.
        self.aborts: deque[int] = deque()  # The ids of requests to abort.
        self.logits_bytes = 0  # Reserved in the arena for `requests`.
        self.last_request_id = 0
        # Aborts come over gRPC, so one can overtake its request. These ids are above `last_request_id`.
        self.early_aborts: set[int] = set()
        self.settled_regions: set[int] = set()  # Offsets of regions that the client owns until it releases them.

    def forget(self, request: Request, *, keep_regions: bool) -> None:
        """Drops a request that is no longer in the engine.

        With `keep_regions` its logits pass to the client, and stop counting against `max_logits_bytes`.
        """
        del self.requests[request.id]
        request.account.book.refund(request.account, request.load)
        if request.regions:
            self.logits_bytes -= request.plan.logits.total_bytes
            request.account.logits_bytes -= request.plan.logits.total_bytes
        for offset, rows in request.regions:
            if keep_regions:
                self.arena.shrink(offset, rows.filled_bytes)
                self.settled_regions.add(offset)
            else:
                self.arena.free(offset)
        request.regions.clear()

    def release(self, offset: int) -> None:
        """Frees a region that the client is done with. The offset is not trusted: an unknown one is ignored."""
        if offset in self.settled_regions:
            self.settled_regions.remove(offset)
            self.arena.free(offset)

    def close(self) -> None:
        self.pipe.close()
        self.arena.close()
        if self.staging_area:
            self.staging_area.close()
