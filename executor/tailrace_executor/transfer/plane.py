"""`DataPlane`: stores tensors by id, in this process or at a peer."""

import asyncio
import atexit
import math
import os
import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import grpc
import numpy as np
from grpc import StatusCode
from grpc_health.v1 import health

from tailrace_executor.memory import available_memory
from tailrace_executor.transfer.link import Backend
from tailrace_executor.transfer.memory_pool import Bytes, MemoryPool
from tailrace_executor.transfer.peers import Peers
from tailrace_executor.transfer.service import TransferService
from tailrace_rpc.auth.keys import Key, StrPath, load_key
from tailrace_rpc.auth.signing import Verifier
from tailrace_rpc.control import methods
from tailrace_rpc.control.aio import shared_loop
from tailrace_rpc.control.server import Handler, bind, make_server
from tailrace_rpc.errors import RequestError, TailraceError
from tailrace_rpc.host.addresses import join_address
from tailrace_rpc.v1.control_pb2 import GetWorkerInfoResponse, WorkerInfo
from tailrace_rpc.v1.transfer_pb2 import MoveRequest

if TYPE_CHECKING:
    import torch


class _Stored(NamedTuple):
    dtype_and_shape: str
    data: Bytes


class _StoredTensors:
    """A plane's `TensorStore`. Stored bytes never change, so a reader needs no lock, and a release cannot harm it."""

    def __init__(self, pool: MemoryPool) -> None:
        self._pool = pool
        self.stored: dict[str, _Stored] = {}

    def find(self, request: MoveRequest) -> Bytes:
        if (stored := self.stored.get(request.id)) is None:
            raise RequestError(f"there is no tensor {request.id!r}", StatusCode.NOT_FOUND)
        wanted = _dtype_and_shape(request)
        if stored.dtype_and_shape != wanted or len(stored.data) != request.size:
            raise RequestError(f"the tensor {request.id!r} is {stored.dtype_and_shape}, not {wanted}")
        return stored.data

    async def memory_for(self, request: MoveRequest) -> Bytes:
        return self._pool.allocate(request.size) if request.put else self.find(request)

    def finish_put(self, request: MoveRequest, data: Bytes) -> None:
        self.stored[request.id] = _Stored(_dtype_and_shape(request), data)

    def drop(self, name: str) -> None:
        self.stored.pop(name, None)
        self._pool.free_dropped()

    async def release(self, name: str) -> None:
        self.drop(name)


class DataPlane:
    """Stores tensors by id, and moves them to and from other planes that have the same key. Thread-safe.

    In every method, `peer` is another plane's `address`, and None means this plane.

    Args:
        backend: What carries the bytes: "torch" or "ucx". Both peers must use the same one.
        key_file: A key with the admin scope. By default $TAILRACE_KEY_FILE, or else the user's own key.
        host: The address to listen on. The bytes are neither encrypted nor signed, so go beyond loopback only on
            a network that you trust.
        port: The port to listen on. With 0, the system picks one.
        capacity: The most bytes to store here. By default, a quarter of free memory.
        timeout: The most seconds for each wait for a peer.
    """

    def __init__(
        self,
        backend: str = "torch",
        *,
        key_file: StrPath | None = None,
        host: str = "127.0.0.1",
        port: int = 0,
        capacity: int | None = None,
        timeout: float = 30.0,
    ) -> None:
        capacity = available_memory() // 4 if capacity is None else capacity
        for name, value in (("capacity", capacity), ("timeout", timeout)):
            if not 0 < value < math.inf:
                raise ValueError(f"{name} must be above 0 and finite, not {value}")
        self._loop = shared_loop()
        self._pool = MemoryPool(capacity)
        settings = Backend(backend, host, timeout, self._pool)
        settings.check()
        settings.prepare()
        key = load_key(key_file).derive(["admin"])
        self._tensors = _StoredTensors(self._pool)
        self._service = TransferService(settings, self._tensors)
        self._peers = Peers(settings, key)
        self._closed = False
        self._pid = os.getpid()
        self._server, self.address = self._run_on_loop(self._listen(key, join_address(host, port)))
        atexit.register(self.close)

    def put(self, id: str, tensor: "torch.Tensor", peer: str | None = None) -> None:
        """Stores a copy of `tensor` at `peer`, replacing any with this id. It can be read as soon as this returns."""
        request = self._move_request(id, tensor)
        request.put = True
        data = _bytes(tensor.detach().cpu().resolve_conj().resolve_neg().contiguous())
        if peer is None:
            copy = self._pool.allocate(len(data))
            np.copyto(copy, data)
            self._tensors.finish_put(request, copy)
        else:
            self._peers.submit(peer, lambda other: other.move(request, data)).result()

    def get(
        self,
        id: str,
        shape: Sequence[int],
        dtype: "torch.dtype",
        peer: str | None = None,
        *,
        out: "torch.Tensor | None" = None,
    ) -> "torch.Tensor":
        """Returns a copy of the tensor that `peer` stores under `id`. `shape` and `dtype` must match that tensor's.

        The copy is a new CPU tensor, or `out` if given. Reusing `out` avoids the page faults of fresh memory.
        """
        import torch

        from tailrace_executor.pages import empty_in_huge_pages

        if out is not None and (out.shape, out.dtype) != (tuple(shape), dtype):
            raise ValueError(f"out is {out.dtype} {list(out.shape)}, not {dtype} {list(shape)}")
        request = self._move_request(id, torch.empty(tuple(shape), dtype=dtype, device="meta"))
        stored = self._tensors.find(request) if peer is None else None
        direct = out is not None and out.is_cpu and out.is_contiguous() and not (out.is_conj() or out.is_neg())
        tensor = out if direct and out is not None else empty_in_huge_pages(tuple(shape), dtype)
        data = _bytes(tensor.detach())
        if stored is not None:
            np.copyto(data, stored)
        else:
            self._peers.submit(str(peer), lambda other: other.move(request, data)).result()
        return tensor if out is None or direct else out.copy_(tensor)

    def release(self, id: str, peer: str | None = None) -> None:
        """Frees the tensor that `peer` stores under `id`. An unknown id is ignored."""
        self._check_call(id)
        if peer is None:
            self._tensors.drop(id)
        else:
            self._peers.submit(peer, lambda other: other.release(id)).result()

    def close(self) -> None:
        """Waits for transfers in progress, stops listening, and frees every tensor stored here."""
        if not self._closed and os.getpid() == self._pid:
            self._closed = True
            atexit.unregister(self.close)
            self._peers.close()
            self._run_on_loop(self._server.stop(1))
            self._service.close()
            self._tensors.stored.clear()
            self._pool.quarantined.clear()
            self._pool.free_dropped()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run_on_loop(self, coroutine: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _check_call(self, id: str) -> None:
        if os.getpid() != self._pid:
            raise TailraceError("this DataPlane belongs to the process that forked this one")
        if self._closed:
            raise TailraceError("the data plane is closed")
        if not isinstance(id, str):
            raise TypeError(f"an id is a string, not {type(id).__name__}")

    def _move_request(self, id: str, like: "torch.Tensor") -> MoveRequest:
        self._check_call(id)
        if like.is_quantized or like.is_nested or str(like.layout) != "torch.strided":
            raise ValueError("a sparse, nested or quantized tensor is more than its bytes; put its parts")
        return MoveRequest(id=id, dtype=str(like.dtype).removeprefix("torch."), shape=like.shape, size=like.nbytes)

    async def _listen(self, key: Key, address: str) -> tuple[grpc.aio.Server, str]:
        info = WorkerInfo(instance_id=secrets.token_hex(16))

        async def get_worker_info(request: object) -> GetWorkerInfoResponse:
            return GetWorkerInfoResponse(info=info)

        handlers: dict[methods.Method[Any, Any], Handler] = {
            methods.GET_WORKER_INFO: get_worker_info,
            methods.MEET: self._service.meet,
            methods.MOVE: self._service.move,
            methods.RELEASE: self._service.release,
        }
        server = make_server(handlers, Verifier(key, info.instance_id), health.aio.HealthServicer(), keepalive=True)
        info.address = bind(server, address)
        await server.start()
        return server, info.address


def _dtype_and_shape(request: MoveRequest) -> str:
    return f"{request.dtype} {list(request.shape)}"


def _bytes(tensor: "torch.Tensor") -> Bytes:
    """The bytes of a contiguous CPU tensor, with no copy."""
    import torch

    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
