"""Split prefill and decode, as the engine loop sees it: tickets go out with leases, and come in for pulls."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import cast

import numpy as np
from grpc import StatusCode

from tailrace_executor.engine import BlockMover
from tailrace_executor.memory import available_memory
from tailrace_executor.transfer.link import Backend
from tailrace_executor.transfer.memory_pool import Bytes, Pool
from tailrace_executor.transfer.peers import Peer, Peers
from tailrace_executor.transfer.service import TransferService
from tailrace_executor.worker.disaggregation.leases import Leases
from tailrace_executor.worker.disaggregation.tickets import Tickets
from tailrace_executor.worker.identity import Site
from tailrace_executor.worker.loader import Loaded
from tailrace_executor.worker.loop_calls import Mailbox
from tailrace_executor.worker.telemetry.stats import Stats
from tailrace_rpc.control.channel import tls_credentials
from tailrace_rpc.errors import LoadError, RequestError, describe
from tailrace_rpc.host.addresses import is_loopback, is_wildcard, join_address
from tailrace_rpc.internal.v1.ticket_pb2 import Ticket
from tailrace_rpc.v1.control_pb2 import WorkerConfig
from tailrace_rpc.v1.transfer_pb2 import MoveRequest


def check_settings(config: WorkerConfig, site: Site) -> None:
    """Before the model loads."""
    try:
        Backend(config.transfer_backend, config.transfer_host, config.transfer_timeout, Pool(0)).check()
    except ValueError as error:
        raise LoadError(f"transfer_backend or transfer_host is wrong: {error}") from None
    if not (is_loopback(config.transfer_host) or site.trusted_network):
        raise LoadError(
            "KV blocks travel unencrypted, so a transfer_host beyond loopback needs serve's --trusted-network"
        )
    tls_credentials(config.transfer_tls_ca or False)


class Handoff:
    """Bytes move on the links' own threads. The loop only copies them out of its cache, and into it."""

    def __init__(self, loaded: Loaded, site: Site, mailbox: Mailbox, stats: Stats) -> None:
        config, self._engine = loaded.config, cast(BlockMover, loaded.engine)
        self._pool = pool = Pool(available_memory() // 4)
        backend = Backend(config.transfer_backend, config.transfer_host, config.transfer_timeout, pool)
        self.tickets = Tickets(site.key, loaded)
        self.leases = Leases(loaded, pool, mailbox, stats)
        self.service = TransferService(backend, self.leases)
        self._peers = Peers(backend, site.key.derive(["admin"]))
        self._pulls: dict[int, Future[Bytes]] = {}  # By sequence id.
        self._mailbox = mailbox
        self._stats = stats
        self._trusted = config.transfer_tls_ca or True
        host, _, port = site.address.rpartition(":")
        self._address = join_address(config.transfer_host, port) if is_wildcard(host) else site.address
        self._tls = site.tls
        self._beyond_loopback = not (is_loopback(host) and is_loopback(config.transfer_host))

    def issue(self, sequence_id: int, prompt: list[int], first_token: int) -> tuple[str, bytes]:
        """A new lease, and its ticket."""
        lease, expiry = self.leases.grant(sequence_id, len(prompt)), time.time() + self.leases.seconds
        ticket = Ticket(address=self._address, tls=self._tls, lease_id=lease, expiry=expiry, first_token=first_token)
        return lease, self.tickets.sign(ticket, prompt)

    def pull(self, sequence_id: int, ticket: Ticket, lacks: range, on_failure: Callable[[RequestError], None]) -> None:
        size, began = self._engine.export_size(len(lacks)), time.monotonic()

        def fetch(peer: Peer) -> Bytes:
            try:
                data = self._pool.take(size)  # Its pages are warm.
            except RequestError:  # What waits for the loop is no larger than the blocks that it will fill.
                data = np.empty(size, np.uint8)
            peer.move(MoveRequest(id=ticket.lease_id, start=lacks.start), data)
            return data

        def arrive(pull: Future[Bytes]) -> None:
            if not self._pulls.pop(sequence_id, None):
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

        self._pulls[sequence_id] = self._peers.send(ticket.address, fetch, ticket.tls and self._trusted)
        self._pulls[sequence_id].add_done_callback(lambda pull: self._mailbox.post(partial(arrive, pull)))

    def forget(self, sequence_id: int) -> None:
        """The sequence has left the engine. Bytes that are on their way to it are dropped when they come."""
        if pull := self._pulls.pop(sequence_id, None):
            pull.cancel()

    def sweep(self) -> None:
        self._pool.sweep()

    def give_up(self, ticket: Ticket) -> None:
        """Tells the context worker. If that fails, its lease runs out by itself."""
        self._peers.send(ticket.address, lambda peer: peer.release(ticket.lease_id), ticket.tls and self._trusted)
