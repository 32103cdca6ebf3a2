"""Every method of `tailrace.v1`, with the scope that it needs."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from google.protobuf.message import Message

from tailrace_rpc.v1 import control_pb2 as control
from tailrace_rpc.v1 import inference_pb2 as inference
from tailrace_rpc.v1 import telemetry_pb2 as telemetry
from tailrace_rpc.v1 import transfer_pb2 as transfer

In = TypeVar("In", bound=Message)
Out = TypeVar("Out", bound=Message)

SERVICES = [
    service
    for file in (control, inference, telemetry, transfer)
    for service in file.DESCRIPTOR.services_by_name.values()
]


@dataclass(frozen=True)
class Method(Generic[In, Out]):
    name: str
    scope: str | None  # None: any scope will do.
    request: type[In]
    response: type[Out]

    @property
    def path(self) -> str:
        return f"/tailrace.v1.{self.name}"


INIT_WORKER = Method("Control/InitWorker", "admin", control.InitWorkerRequest, control.InitWorkerResponse)
SHUTDOWN = Method("Control/Shutdown", "admin", control.ShutdownRequest, control.ShutdownResponse)
RESET_PREFIX_CACHE = Method(
    "Control/ResetPrefixCache", "admin", control.ResetPrefixCacheRequest, control.ResetPrefixCacheResponse
)
UPDATE_WEIGHTS = Method("Control/UpdateWeights", "admin", control.UpdateWeightsRequest, control.UpdateWeightsResponse)
STAGE_WEIGHTS = Method("Control/StageWeights", "admin", control.StageWeightsRequest, control.StageWeightsResponse)
PAUSE_GENERATION = Method(
    "Control/PauseGeneration", "admin", control.PauseGenerationRequest, control.PauseGenerationResponse
)
RESUME_GENERATION = Method(
    "Control/ResumeGeneration", "admin", control.ResumeGenerationRequest, control.ResumeGenerationResponse
)
SLEEP = Method("Control/Sleep", "admin", control.SleepRequest, control.SleepResponse)
WAKE_UP = Method("Control/WakeUp", "admin", control.WakeUpRequest, control.WakeUpResponse)
ATTACH = Method("Control/Attach", "generate", control.AttachRequest, control.AttachResponse)
ABORT = Method("Control/Abort", "generate", control.AbortRequest, control.AbortResponse)
GET_WORKER_INFO = Method("Control/GetWorkerInfo", None, control.GetWorkerInfoRequest, control.GetWorkerInfoResponse)
FETCH_STATS = Method("Telemetry/FetchStats", "stats", telemetry.FetchStatsRequest, telemetry.FetchStatsResponse)
FETCH_KV_CACHE_EVENTS = Method(
    "Telemetry/FetchKvCacheEvents",
    "events",
    telemetry.FetchKvCacheEventsRequest,
    telemetry.FetchKvCacheEventsResponse,
)
WATCH_STATS = Method("Telemetry/WatchStats", "stats", telemetry.WatchStatsRequest, telemetry.WatchStatsResponse)
WATCH_KV_CACHE_EVENTS = Method(
    "Telemetry/WatchKvCacheEvents", "events", telemetry.WatchKvCacheEventsRequest, telemetry.WatchKvCacheEventsResponse
)
GENERATE = Method("Inference/Generate", "generate", inference.GenerateRequest, inference.GenerateResponse)
TOKENIZE = Method("Inference/Tokenize", "generate", inference.TokenizeRequest, inference.TokenizeResponse)
DETOKENIZE = Method("Inference/Detokenize", "generate", inference.DetokenizeRequest, inference.DetokenizeResponse)
GET_VOCABULARY = Method(
    "Inference/GetVocabulary", "generate", inference.GetVocabularyRequest, inference.GetVocabularyResponse
)
MEET = Method("Transfer/Meet", "admin", transfer.MeetRequest, transfer.MeetResponse)
MOVE = Method("Transfer/Move", "admin", transfer.MoveRequest, transfer.MoveResponse)
RELEASE = Method("Transfer/Release", "admin", transfer.ReleaseRequest, transfer.ReleaseResponse)
