"""The transport for other hosts: one Generate call for each request, with logits inline.

A gRPC server accepts all calls from one queue, so a burst of thousands would hold up every caller's control calls.
Only enough calls to keep the worker's batch full are therefore open at once, and further requests wait here. Each
tenant has that many, so that none waits behind another's requests.
"""

import asyncio
import concurrent.futures
import contextlib
import mmap
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any

import grpc
from grpc import StatusCode

from tailrace_rpc.control import methods
from tailrace_rpc.control.aio import shared_loop
from tailrace_rpc.control.channel import FROM_WORKER, Channel
from tailrace_rpc.datapath.ledger import Ledger, LogitsBuffer, RequestState
from tailrace_rpc.errors import RequestError, describe
from tailrace_rpc.logprobs import message_bytes
from tailrace_rpc.output_ids import make_output_id
from tailrace_rpc.v1.inference_pb2 import GenerateRequest, GenerateResponse, LogitsShape

# After a call breaks, the heartbeat stream has this long to show that the worker is dead. If it does, the request
# fails with EngineDeadError rather than RequestError.
_DEATH_CHECK_SECONDS = 3.0
_MIN_OPEN_CALLS = 512


class _PrivateMemory:
    """Private memory for logits. Pages that are never written cost nothing."""

    def __init__(self, size: int) -> None:
        self.map = mmap.mmap(-1, size, mmap.MAP_PRIVATE)

    def mark_filled(self, size: int) -> None:
        pass

    def view(self, size: int) -> memoryview:
        return memoryview(self.map)[:size]


def _logits_buffer(shape: LogitsShape) -> LogitsBuffer | None:
    return LogitsBuffer(_PrivateMemory, shape.max_rows, shape.columns, shape.dtype) if shape.max_rows else None


class _Tenant:
    """Both are by request id."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.calls: dict[int, asyncio.Task[None]] = {}
        self.unsent: OrderedDict[int, tuple[RequestState, GenerateRequest]] = OrderedDict()


class RemoteTransport:
    name = "grpc"

    def __init__(self, channel: Channel, ledger: Ledger, max_batch_size: int) -> None:
        self._channel = channel
        self._ledger = ledger
        self._loop = shared_loop()
        self._max_open_calls = max(2 * max_batch_size, _MIN_OPEN_CALLS)
        # Only the event loop's thread uses these.
        self._tenants: dict[str, _Tenant] = {}  # Those that have requests.
        self._tenant_of: dict[int, _Tenant] = {}  # By request id.
        self._connection = asyncio.run_coroutine_threadsafe(self._connect(), self._loop).result()

    def submit(self, requests: Sequence[tuple[RequestState, GenerateRequest]]) -> None:
        with self._ledger.lock:
            for state, _ in requests:
                self._ledger.open(state)
            self._loop.call_soon_threadsafe(self._enqueue, requests)

    def abort(self, states: list[RequestState]) -> None:
        """Ends the requests without waiting for the worker.

        Logits and logprobs arrive no later than their tokens, so the results received so far are consistent.
        """
        with self._ledger.lock:
            for state in states:
                self._ledger.cancel(state)
        self._ledger.wake()
        self._loop.call_soon_threadsafe(self._cancel, [state.id for state in states])

    def tick(self) -> None:
        pass

    def close(self) -> None:
        closing = asyncio.run_coroutine_threadsafe(self._close(), self._loop)
        with contextlib.suppress(concurrent.futures.TimeoutError):
            closing.result(1)
        self._ledger.fail_all()

    async def _connect(self) -> grpc.aio.Channel:
        return self._channel.open_async()

    async def _close(self) -> None:
        self._cancel([request_id for tenant in self._tenants.values() for request_id in tenant.unsent])
        # A draining worker's last results may arrive just after it closes the attachment.
        if calls := [call for tenant in self._tenants.values() for call in tenant.calls.values()]:
            await asyncio.wait(calls, timeout=0.2)
        self._cancel(list(self._tenant_of))
        await self._connection.close()

    def _enqueue(self, requests: Sequence[tuple[RequestState, GenerateRequest]]) -> None:
        for state, request in requests:
            tenant = self._tenant_of[state.id] = self._tenants.setdefault(request.tenant, _Tenant(request.tenant))
            tenant.unsent[state.id] = state, request
            self._start_calls(tenant)

    def _start_calls(self, tenant: _Tenant) -> None:
        while tenant.unsent and len(tenant.calls) < self._max_open_calls:
            request_id, (state, request) = tenant.unsent.popitem(last=False)
            if state.done:
                del self._tenant_of[request_id]
            else:
                task = tenant.calls[request_id] = self._loop.create_task(self._run(state, request))
                task.add_done_callback(partial(self._call_ended, request_id))
        if not tenant.calls:
            del self._tenants[tenant.name]

    def _call_ended(self, request_id: int, task: "asyncio.Task[None]") -> None:
        tenant = self._tenant_of.pop(request_id)
        del tenant.calls[request_id]
        self._start_calls(tenant)

    def _cancel(self, request_ids: list[int]) -> None:
        for request_id in request_ids:
            if (tenant := self._tenant_of.get(request_id)) is None:
                continue
            if tenant.unsent.pop(request_id, None):
                del self._tenant_of[request_id]
            else:
                tenant.calls[request_id].cancel()

    async def _run(self, state: RequestState, request: GenerateRequest) -> None:
        body, metadata = self._channel.sign(methods.GENERATE, request)
        stub: Any = self._connection.unary_stream(methods.GENERATE.path, None, GenerateResponse.FromString)
        call = stub(body, metadata=metadata)
        cause, code = "the worker ended the call before the request", StatusCode.DATA_LOSS
        try:
            async for response in call:
                self._apply(state, response)
        except grpc.aio.AioRpcError as error:
            cause, code = error.details() or error.code().name, error.code()
            if FROM_WORKER not in tuple(error.trailing_metadata() or ()):
                await asyncio.sleep(_DEATH_CHECK_SECONDS)
        except Exception as error:
            cause, code = f"the results could not be read: {describe(error)}", StatusCode.INTERNAL
        finally:
            call.cancel()
        with self._ledger.lock:
            if not state.done:
                self._ledger.close(state, partial(RequestError, cause, code))
        self._ledger.wake()

    def _apply(self, state: RequestState, response: GenerateResponse) -> None:
        ledger, kind = self._ledger, response.WhichOneof("event")
        if kind in ("logits", "hidden_states"):
            chunk = getattr(response, kind)
            buffer = state.buffer(kind, chunk.index if chunk.HasField("index") else None)
            assert buffer and isinstance(buffer.memory, _PrivateMemory)
            buffer.memory.map.write(chunk.data)
            return
        with ledger.lock:
            if state.done:
                return
            if kind == "accepted":
                accepted = response.accepted
                state.prompt_token_ids = array("i", accepted.prompt_token_ids[:]) or state.prompt_token_ids
                state.context_logits = _logits_buffer(accepted.context_logits)
                state.context_hidden_states = _logits_buffer(accepted.context_hidden_states)
                for output in state.outputs:
                    output.hidden_states = _logits_buffer(accepted.generation_hidden_states)
                    output.logits = _logits_buffer(accepted.generation_logits)
            elif kind == "computed":
                state.mark_prefilled(response.computed.cached_tokens, response.computed.prefill_seconds)
            elif kind == "prompt_logprobs":
                rows = message_bytes(response.prompt_logprobs.rows)
                state.outputs[response.prompt_logprobs.index].add_scores(rows, prompt=True)
            elif kind == "delta":
                delta = response.delta
                output = state.outputs[delta.index]
                output.add_scores(message_bytes(delta.logprobs), prompt=False)
                if delta.token_ids:
                    output.expect_version(delta.weight_version)
                output.tokens += delta.token_ids
                if delta.text:
                    output.texts.append(delta.text)
                for result in delta.postprocess_results:
                    output.add_result(result)
                ledger.queue_wakeups(state.on_update)
                if delta.HasField("finish"):
                    ledger.end_output(make_output_id(state.id, delta.index), delta.finish)
        ledger.wake()
