"""The methods of `LLM` that a training loop calls."""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import grpc

from tailrace._connection.link import Link
from tailrace._connection.proxy import Proxy
from tailrace._request_parts.arguments import FOR_SLEEP, explain_unknown
from tailrace._training.staging import Stager
from tailrace._training.tensors import read_weights
from tailrace_rpc.auth.keys import StrPath
from tailrace_rpc.control import methods
from tailrace_rpc.control.channel import call_error
from tailrace_rpc.control.methods import In, Method
from tailrace_rpc.errors import RequestError
from tailrace_rpc.training import MAX_WEIGHT_VERSION, PAUSE_MODES
from tailrace_rpc.v1 import control_pb2 as pb

Mode = Literal["wait", "abort", "keep"]
Tags = str | Iterable[str] | None


class TrainingCalls:
    """Each method needs the admin scope, and acts on the worker for all of its clients."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._stager = Stager()

    def update_weights(
        self,
        weights: Mapping[str, Any] | Iterable[tuple[str, Any]] | StrPath,
        *,
        mode: Mode = "wait",
        weight_version: int | None = None,
    ) -> int:
        """Replaces some or all of the model's weights, and returns their new version.

        An update is whole or not at all: a wrong name or shape, or a value that is not finite, raises `RequestError`,
        and the old weights go on serving. An update empties the prefix cache, and wakes the weights if they sleep.

        Args:
            weights: A mapping of names to tensors, pairs such as `model.named_parameters()`, or a folder of
                safetensors on the worker's host. A tensor is torch's, on any device, or a numpy array.
            mode: What happens to unfinished requests. With "wait" they finish first, with "abort" they are
                cancelled, and with "keep" they go on with the new weights. Later requests wait for the update.
            weight_version: The version that results then report. By default, the last one plus 1.
        """
        request = pb.UpdateWeightsRequest(mode=_mode(mode), weight_version=_version(weight_version))
        proxy = self._link.live(wait=True)
        request.after.CopyFrom(_last_request(proxy))
        if isinstance(weights, str | os.PathLike):
            if not (folder := os.fspath(weights)):
                raise ValueError("the folder of weights has an empty name")
            request.folder = os.path.abspath(os.path.expanduser(folder)) if proxy.transport.name == "zmq" else folder
            return _call(proxy, methods.UPDATE_WEIGHTS, request).weight_version
        with self._stager.stage(proxy, read_weights(weights)) as staged:
            request.staged.CopyFrom(staged)
            return _call(proxy, methods.UPDATE_WEIGHTS, request).weight_version

    def pause_generation(self, mode: Mode = "abort") -> None:
        """Stops the engine until `resume_generation`. New requests wait. `mode` is as for `update_weights`."""
        proxy = self._link.live(wait=True)
        _call(proxy, methods.PAUSE_GENERATION, pb.PauseGenerationRequest(mode=_mode(mode), after=_last_request(proxy)))

    def resume_generation(self) -> None:
        """Ends the pause, if there is one."""
        _call(self._link.live(wait=True), methods.RESUME_GENERATION, pb.ResumeGenerationRequest())

    @explain_unknown(FOR_SLEEP, "LLM.sleep")
    def sleep(self, tags: Tags = None, *, mode: Mode = "wait") -> None:
        """Gives memory back to the system, until `wakeup`. Meanwhile new requests fail with the code UNAVAILABLE.

        The tags are "kv_cache", and "model" or "model_weights". None means both. `mode` is as for `update_weights`.
        """
        proxy = self._link.live(wait=True)
        _call(proxy, methods.SLEEP, pb.SleepRequest(tags=_tags(tags), mode=_mode(mode), after=_last_request(proxy)))

    def wakeup(self, tags: Tags = None) -> None:
        """Undoes `sleep`, for these tags or for all. The weights come back as they were, and the KV cache empty."""
        _call(self._link.live(wait=True), methods.WAKE_UP, pb.WakeUpRequest(tags=_tags(tags)))


def _call(proxy: Proxy, method: Method[In, Any], request: In) -> pb.TrainingState:
    """It may wait for requests, so it has no deadline. If the worker dies or stalls, the proxy closes the channel."""
    try:
        call = proxy.channel.start(method, request, None)
        try:
            state: pb.TrainingState = call.result().state
        except grpc.RpcError as error:
            raise call_error(error) from None
        finally:
            call.cancel()  # After Ctrl-C, this makes the worker end the call's pause.
    except RequestError as error:
        proxy.raise_call_error(error)
    proxy.note_training_state(state)
    return state


def _last_request(proxy: Proxy) -> pb.LastRequest:
    return pb.LastRequest(attachment_id=proxy.attachment_id, request_id=proxy.ledger.last_id)


def _mode(name: str) -> "pb.PauseMode.ValueType":
    if not (isinstance(name, str) and name in PAUSE_MODES):
        raise ValueError(f"mode must be 'wait', 'abort' or 'keep', not {name!r}")
    return PAUSE_MODES[name]


def _version(given: Any) -> int | None:
    if given is None:
        return None
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        raise TypeError(f"weight_version must be an integer, not {type(given).__name__}")
    if not 0 <= (version := operator.index(given)) <= MAX_WEIGHT_VERSION:
        raise ValueError(f"weight_version must be from 0 to {MAX_WEIGHT_VERSION}, not {version}")
    return version


def _tags(given: Tags) -> list[str]:
    if given is None:
        return []
    tags = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(tag, str) for tag in tags):
        raise TypeError(f"tags must be strings, such as ['kv_cache'], not {given!r}")
    if not tags:
        raise ValueError("tags is empty; pass None for all")
    return tags
