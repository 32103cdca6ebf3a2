"""Puts tensors in a worker's `Inbox`. This is how the SDK sends new weights from another host."""

from grpc import StatusCode

from tailrace_executor.network import address_towards, interface_of
from tailrace_executor.transfer.link import Backend
from tailrace_executor.transfer.memory_pool import Bytes, MemoryPool
from tailrace_executor.transfer.peers import Peer
from tailrace_rpc.control.channel import Channel
from tailrace_rpc.errors import RequestError
from tailrace_rpc.host.addresses import is_loopback
from tailrace_rpc.v1.control_pb2 import StageWeightsResponse
from tailrace_rpc.v1.transfer_pb2 import MoveRequest


class Sender:
    """One link to the worker behind `channel`. One thread makes, uses and closes it."""

    def __init__(self, channel: Channel, staging: StageWeightsResponse) -> None:
        if is_loopback(staging.transfer_host) and not _is_on_this_host(channel.address):
            raise RequestError(
                "the worker takes tensors only from its own host; serve it with --transfer-host and "
                "--trusted-network, or give it a folder on its host",
                StatusCode.FAILED_PRECONDITION,
            )
        try:
            host = address_towards(staging.transfer_host)
            backend = Backend(staging.transfer_backend, host, staging.transfer_timeout, MemoryPool(0))
            backend.check()
        except (OSError, ValueError) as error:
            cause = f"cannot send tensors to the worker's transfer_host {staging.transfer_host}: {error}"
            raise RequestError(cause, StatusCode.FAILED_PRECONDITION) from None
        self._peer = Peer(backend, channel.key, channel.address, channel.tls)
        self._group = staging.staging_id

    def put(self, name: str, data: Bytes) -> None:
        self._peer.move(MoveRequest(id=f"{self._group}/{name}", put=True), data)

    def close(self) -> None:
        self._peer.close()


def _is_on_this_host(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return host.startswith("unix") or is_loopback(host) or bool(interface_of(host))
    except ValueError:
        return False
