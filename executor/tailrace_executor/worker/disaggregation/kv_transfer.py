"""Moves a prompt's KV blocks from a context worker to a generation worker. Any worker can be either.

The context worker pins the blocks under a lease, and gives the caller a signed ticket for them. The caller
takes the ticket to the generation worker, which pulls the blocks over the Transfer service.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import cast

import numpy as np
from grpc import StatusCode

from tailrace_executor.engine import BlockMover
from tailrace_executor.memory import available_memory
from tailrace_executor.transfer.inbox import Inbox
from tailrace_executor.transfer.link import Backend
from tailrace_executor.transfer.memory_pool import Bytes, MemoryPool
from tailrace_executor.transfer.peers import Peer, Peers
from tailrace_executor.transfer.service import TransferService
from tailrace_executor.worker.disaggregation.leases import Leases
from tailrace_executor.worker.disaggregation.tickets import Tickets
from tailrace_executor.worker.identity import Identity
from tailrace_executor.worker.loader import LoadedModel
from tailrace_executor.worker.loop_calls import LoopCalls
from tailrace_executor.worker.telemetry.stats import Stats
from tailrace_rpc.control.channel import tls_credentials
from tailrace_rpc.errors import LoadError, RequestError, describe
from tailrace_rpc.host.addresses import is_loopback, is_wildcard, join_address
from tailrace_rpc.internal.v1.ticket_pb2 import Ticket
from tailrace_rpc.v1.control_pb2 import WorkerConfig
from tailrace_rpc.v1.transfer_pb2 import MoveRequest


def check_transfer_settings(config: WorkerConfig, identity: Identity) -> None:
    """Finds wrong settings before the model takes its time to load."""
    try:
        Backend(config.transfer_backend, config.transfer_host, config.transfer_timeout, MemoryPool(0)).check()
    except ValueError as error:
        raise LoadError(f"transfer_backend or transfer_host is wrong: {error}") from None
    if not (is_loopback(config.transfer_host) or identity.trusted_network):
        raise LoadError(
            "KV blocks travel unencrypted, so a transfer_host beyond loopback needs serve's --trusted-network"
        )
    tls_credentials(config.transfer_tls_ca or False)


class KvTransfer:
    """Other threads move the bytes between workers. The engine loop only copies them out of its cache, and into it."""

    def __init__(self, loaded: LoadedModel, identity: Identity, loop_calls: LoopCalls, stats: Stats) -> None:
        config, self._engine = loaded.config, cast(BlockMover, loaded.engine)
        self._pool = pool = MemoryPool(available_memory() // 4)
        backend = Backend(config.transfer_backend, config.transfer_host, config.transfer_timeout, pool)
        self.tickets = Tickets(identity.key, loaded)
        self.leases = Leases(loaded, pool, loop_calls, stats)
        self.inbox = Inbox(pool, self.leases)  # Weight updates from other hosts come by the same service.
        self.service = TransferService(backend, self.inbox)
        self._peers = Peers(backend, identity.key.derive(["admin"]))
        self._pulls: dict[int, Future[Bytes]] = {}  # By sequence id.
        self._loop_calls = loop_calls
        self._stats = stats
        self._tls_ca = config.transfer_tls_ca
        host, _, port = identity.address.rpartition(":")
        self._address = join_address(config.transfer_host, port) if is_wildcard(host) else identity.address
        self._tls = identity.tls
        self._beyond_loopback = not (is_loopback(host) and is_loopback(config.transfer_host))

    def issue_ticket(self, sequence_id: int, prompt: Sequence[int], first_token: int) -> tuple[str, bytes]:
        """On the context worker: pins a finished sequence's blocks, and returns the lease's id and its ticket."""
        lease, expiry = self.leases.grant(sequence_id, len(prompt)), time.time() + self.leases.seconds
        ticket = Ticket(address=self._address, tls=self._tls, lease_id=lease, expiry=expiry, first_token=first_token)
        return lease, self.tickets.sign(ticket, prompt)

    def pull(
        self, sequence_id: int, ticket: Ticket, positions: range, on_failure: Callable[[RequestError], None]
    ) -> None:
        """On the generation worker: starts to fetch the keys and values of the prompt positions that it lacks."""
        size, began = self._engine.export_size(len(positions)), time.monotonic()

        def fetch(peer: Peer) -> Bytes:
            try:
                data = self._pool.allocate(size)  # Reused memory, which causes no page faults.
            except RequestError:  # The pool is full. This is still bounded: the cache has reserved as much in blocks.
                data = np.empty(size, np.uint8)
            peer.move(MoveRequest(id=ticket.lease_id, start=positions.start), data)
            return data

        def on_arrival(pull: Future[Bytes]) -> None:
            if not self._pulls.pop(sequence_id, None):  # It was cancelled.
                return
            if error := pull.exception():
                code = error.code if isinstance(error, RequestError) else StatusCode.INTERNAL
                cause = f"the prompt's blocks did not come from {ticket.address}: {describe(error)}"
                if is_loopback(ticket.address.rpartition(":")[0]) and self._beyond_loopback:
                    cause += " (a context worker on another host needs transfer_host)"
                on_failure(RequestError(cause, code))
            else:
                self._engine.import_blocks(sequence_id, pull.result().data)
                self._stats.count_transfer(sequence_id, time.monotonic() - began, size)

        self._pulls[sequence_id] = self._peers.submit(ticket.address, fetch, self._tls_for(ticket))
        self._pulls[sequence_id].add_done_callback(lambda pull: self._loop_calls.call_soon(partial(on_arrival, pull)))

    def cancel_pull(self, sequence_id: int) -> None:
        """For a sequence that has left the engine. Bytes that are already on their way are dropped when they come."""
        if pull := self._pulls.pop(sequence_id, None):
            pull.cancel()

    def clean_up(self) -> float:
        """Ends expired leases and frees used buffers. Returns the seconds until the next lease expires, or inf."""
        next_expiry = self.leases.expire()
        self._pool.free_dropped()
        return next_expiry

    def release_ticket(self, ticket: Ticket) -> None:
        """Tells the context worker that the blocks will not be pulled. If that fails, the lease still expires."""
        self._peers.submit(ticket.address, lambda peer: peer.release(ticket.lease_id), self._tls_for(ticket))

    def _tls_for(self, ticket: Ticket) -> bool | str:
        """What `Channel` takes: False for plaintext, a file of certificates to trust, or True for the system's."""
        if not ticket.tls:
            return False
        return self._tls_ca or True
