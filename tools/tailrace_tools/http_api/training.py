"""The admin routes: weight updates, pauses and sleep.

This process holds no admin key. Each body stands for one gRPC request, which the caller has signed. The request is
relayed with that signature, and the worker verifies it.
"""

from typing import Any, ClassVar, Literal

from google.protobuf.message import Message
from pydantic import Field
from typing_extensions import TypedDict

from tailrace_rpc.control import methods
from tailrace_rpc.training import MAX_WEIGHT_VERSION, PAUSE_MODES
from tailrace_rpc.v1 import control_pb2 as pb
from tailrace_tools.http_api.backend import Call
from tailrace_tools.http_api.openai.requests import Body

Mode = Literal["wait", "abort", "keep"]


class TrainingState(TypedDict):
    instance_id: str
    weight_version: int
    paused: bool
    sleeping: list[str]


class AdminBody(Body):
    """Its fields have the names of the gRPC request's."""

    method: ClassVar[methods.Method[Any, Any]]

    def as_request(self) -> Message:
        fields = {name: PAUSE_MODES[value] if name == "mode" else value for name, value in self}
        request: Message = self.method.request(**fields)
        return request


class UpdateWeightsRequest(AdminBody):
    method = methods.UPDATE_WEIGHTS
    folder: str = Field(min_length=1)
    mode: Mode = "wait"
    weight_version: int | None = Field(None, ge=0, le=MAX_WEIGHT_VERSION)


class PauseRequest(AdminBody):
    method = methods.PAUSE_GENERATION
    mode: Mode = "abort"


class ResumeRequest(AdminBody):
    method = methods.RESUME_GENERATION


class ReleaseMemoryRequest(AdminBody):
    method = methods.SLEEP
    tags: list[str] | None = Field(None, min_length=1)
    mode: Mode = "wait"


class ResumeMemoryRequest(AdminBody):
    method = methods.WAKE_UP
    tags: list[str] | None = Field(None, min_length=1)


async def update_weights(call: Call, body: UpdateWeightsRequest) -> TrainingState:
    """Replace the model's weights with those in a folder of safetensors on the worker's host."""
    return await _relay(call, body)


async def pause(call: Call, body: PauseRequest) -> TrainingState:
    """Stop generation. New requests wait."""
    return await _relay(call, body)


async def resume(call: Call, body: ResumeRequest) -> TrainingState:
    """End the pause."""
    return await _relay(call, body)


async def release_memory(call: Call, body: ReleaseMemoryRequest) -> TrainingState:
    """Put the KV cache, the weights or both to sleep. New requests get a 503."""
    return await _relay(call, body)


async def resume_memory(call: Call, body: ResumeMemoryRequest) -> TrainingState:
    """Wake up what sleeps."""
    return await _relay(call, body)


async def get_state(call: Call) -> TrainingState:
    """Give the version of the weights, whether the worker is paused, what sleeps, and the id that signatures cover."""
    info = await call.backend.fetch_info()
    return _as_json(info.instance_id, info.training)


ADMIN_ROUTES: dict[str, Any] = {
    "/update_weights": update_weights,
    "/pause": pause,
    "/resume": resume,
    "/release_memory": release_memory,
    "/resume_memory": resume_memory,
}


async def _relay(call: Call, body: AdminBody) -> TrainingState:
    worker = await call.backend.worker()
    state = (await call.backend.relay(body.method, body.as_request(), call.signature)).state
    worker.proxy.note_training_state(state)
    return _as_json(worker.info.instance_id, state)


def _as_json(instance_id: str, state: pb.TrainingState) -> TrainingState:
    return TrainingState(
        instance_id=instance_id, weight_version=state.weight_version, paused=state.paused, sleeping=state.sleeping[:]
    )
