"""One client's place in the worker: its request pipe, its arena, and the requests that it has not settled."""

import itertools
import secrets
from collections import OrderedDict
from dataclasses import dataclass, field

import zmq

from tailrace_executor.engine import LogitsRows
from tailrace_executor.worker.requests.planning import Plan
from tailrace_rpc.auth.keys import Key
from tailrace_rpc.datapath.pipes import AttachmentKeys, Receiver
from tailrace_rpc.host.descriptors import check_descriptors
from tailrace_rpc.internal.v1.frames_pb2 import Accepted, Region
from tailrace_rpc.internal.v1.processes_pb2 import Order
from tailrace_rpc.limits import INDEX_BITS, ITEM_BYTES, REQUEST_BITS
from tailrace_rpc.logprobs import row_type
from tailrace_shm import ArenaWriter

# The engine's sequence id is the client's number shifted left by this much, plus the output id.
CLIENT_SHIFT = REQUEST_BITS + INDEX_BITS
OUTPUT_MASK = (1 << CLIENT_SHIFT) - 1
_numbers = itertools.count()


class Outbox:
    """What has gathered for one client and one postprocessor since their last frame."""

    def __init__(self, client: int, lane: int) -> None:
        self.lane = lane  # 0 is the engine loop's own postprocessor.
        self.order = Order(client=client)
        self.outputs: list[int] = []  # The token columns, which lists gather faster than a message would.
        self.tokens: list[int] = []
        self.bulk = 0  # Roughly the bytes of prompts, logprobs and errors in the order.
        self.acknowledged = 0
        self._sealed: list[Order] = []

    def seal(self) -> None:
        """Starts a new order."""
        frame = self.order.delivery.frame
        frame.token_outputs.extend(self.outputs)
        frame.tokens.extend(self.tokens)
        self._sealed.append(self.order)
        self.order, self.outputs, self.tokens, self.bulk = Order(client=self.order.client), [], [], 0

    def take(self) -> list[Order]:
        self.seal()
        sealed, self._sealed = self._sealed, []
        return sealed


@dataclass(eq=False, slots=True)
class Request:
    """It lives from its arrival until the client settles it, which may be well after its last token."""

    id: int
    client: "Attachment"
    outbox: Outbox
    plan: Plan
    arrived: float
    running: set[int] = field(default_factory=set)  # Its sequences that the engine has.
    regions: list[tuple[int, LogitsRows]] = field(default_factory=list)  # With their offsets.
    context_logits: LogitsRows | None = None
    generation_logits: list[LogitsRows] = field(default_factory=list)  # These two are by output, or empty.
    prompt_logprobs: list[LogitsRows] = field(default_factory=list)
    prefilled: bool = False
    patient: bool = False  # Its tokens can wait in the outbox for a frame that goes anyway.
    lease: str = ""  # Once a context-only request has finished.


class Attachment:
    """Made on the gRPC thread; from `Loop.attach` on, only the engine loop touches it."""

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], key: Key, result_address: str, nonce: bytes) -> None:
        check_descriptors("the worker")
        self.number = next(_numbers)
        self.id = secrets.token_hex(16)  # Unguessable, since it lets its holder abort requests.
        self.keys = AttachmentKeys.derive(key, self.id, nonce)
        self.result_address = result_address
        self.pipe = Receiver(context).expect(self.keys.requests)
        try:
            self.arena = ArenaWriter()
        except OSError:
            self.pipe.close()
            raise
        self.outboxes: list[Outbox] = []  # One for each lane, once it is attached.
        self.requests: dict[int, Request] = {}
        self.held: OrderedDict[int, Request] = OrderedDict()  # Waiting for room for their logits.
        self.logits_bytes = 0  # Reserved for `requests`.
        self.last_request_id = 0
        self.is_gateway = False  # It stands for all Generate calls, and limits what each leaves unread itself.
        self.is_admin = False
        self.early_aborts: set[int] = set()  # Above last_request_id: they overtook their requests.
        self.settled_regions: set[int] = set()  # The client's own, until it releases them.

    def reserve_logits(self, request: Request, columns: int, accepted: Accepted) -> None:
        """Gives the request its regions. Raises MemoryError with none reserved."""
        plan = request.plan
        self.logits_bytes += plan.logits_bytes

        def reserve(region: Region, rows: int, row_bytes: int) -> LogitsRows:
            region.offset, region.rows = self.arena.reserve(rows * row_bytes), rows
            room = LogitsRows(self.arena.view(region.offset, rows * row_bytes), row_bytes, plan.logits_dtype)
            request.regions.append((region.offset, room))
            return room

        def reserve_matrix(region: Region, rows: int) -> LogitsRows:
            region.columns, region.dtype = columns, plan.logits_dtype
            return reserve(region, rows, columns * ITEM_BYTES[plan.logits_dtype])

        try:
            if plan.context_rows:
                request.context_logits = reserve_matrix(accepted.context_logits, plan.context_rows)
            for _ in range(plan.n):
                if plan.generation_rows:
                    request.generation_logits.append(
                        reserve_matrix(accepted.generation_logits.add(), plan.generation_rows)
                    )
                if plan.logprob_rows:
                    row_bytes = row_type(plan.prompt_logprobs or 0).itemsize
                    request.prompt_logprobs.append(
                        reserve(accepted.prompt_logprobs.add(), plan.logprob_rows, row_bytes)
                    )
        except MemoryError:
            self.logits_bytes -= plan.logits_bytes
            while request.regions:
                self.arena.free(request.regions.pop()[0])
            raise

    def forget(self, request: Request, *, keep_regions: bool) -> None:
        """For a request that the engine no longer has. Kept regions count against no limit."""
        del self.requests[request.id]
        if request.regions:
            self.logits_bytes -= request.plan.logits_bytes
        for offset, rows in request.regions:
            if keep_regions:
                self.arena.shrink(offset, rows.filled_bytes)
                self.settled_regions.add(offset)
            else:
                self.arena.free(offset)
        request.regions.clear()

    def release(self, offset: int) -> None:
        """Offsets come from the client: any that it does not hold is passed over."""
        if offset in self.settled_regions:
            self.settled_regions.remove(offset)
            self.arena.free(offset)

    def close(self) -> None:
        self.pipe.close()
        self.arena.close()
