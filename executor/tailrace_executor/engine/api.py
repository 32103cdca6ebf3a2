"""What the worker asks of an engine.

The worker validates requests, splits each into one sequence for each output, and calls the engine
from one thread. The engine ends each sequence once, in `finished` or `failed`, unless it is aborted.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, Protocol

from tailrace_executor.engine.parallel.launcher import Launch
from tailrace_rpc.logprobs import LogprobRows
from tailrace_rpc.v1.control_pb2 import WorkerConfig
from tailrace_rpc.v1.telemetry_pb2 import KvCacheEvent


@dataclass(frozen=True, kw_only=True)
class EngineContext:
    """The worker's services to an engine."""

    # Tells the caller how a load is going. Any thread may call it.
    report: Callable[[str], None] = lambda stage: None
    # Shows that a long step is getting somewhere, so that it does not count as stuck.
    progress: Callable[[], None] = lambda: None
    # With a timeline on, wraps a function so that its calls show under a name. None when it is off.
    trace: Callable[[str, Callable[..., Any]], Callable[..., Any]] | None = None
    # Ends the worker, for a cause found outside a step. Any thread may call it.
    fail: Callable[[str], None] = lambda cause: None
    # Has the worker step again, after a step that was `blocked`. Any thread may call it.
    wake: Callable[[], None] = lambda: None
    # Set where a launcher has started the other ranks already.
    launch: Launch | None = None


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    vocab_size: int
    max_seq_len: int
    max_num_tokens: int
    tokens_per_block: int = 0  # 0, like num_blocks, for an engine with no paged cache.
    num_blocks: int = 0
    end_token_ids: tuple[int, ...] = ()
    dtype: str = "float32"
    device: str = "cpu"
    versions: dict[str, str] = field(default_factory=dict)
    kernels: str = ""
    fused: bool = False
    other_pids: tuple[int, ...] = ()  # Of the ranks after 0.
    fingerprint: str = ""  # Of the model. Set only by an engine that is a `BlockMover`.
    takes_adapters: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class Sampling:
    """How to choose a token, with every default filled in."""

    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    bad_token_ids: tuple[int, ...] = ()
    min_tokens: int = 0


class LogitsRows:
    """Room in shared memory for rows of logits, to be written once each, in order."""

    def __init__(self, memory: memoryview, row_bytes: int, dtype: str = "float32") -> None:
        self.dtype = dtype  # By torch's name.
        self._memory = memory
        self._row_bytes = row_bytes
        self.filled_bytes = 0

    @property
    def is_full(self) -> bool:
        return self.filled_bytes == len(self._memory)

    def next_rows(self, count: int) -> memoryview:
        """Fill these before the step returns, and do not keep them."""
        start = self.filled_bytes
        self.filled_bytes += count * self._row_bytes
        assert self.filled_bytes <= len(self._memory)
        return self._memory[start : self.filled_bytes]


class AdapterSource(NamedTuple):
    name: str
    path: str  # A folder, or a Hugging Face name.


@dataclass(slots=True)
class SequenceRequest:
    """One output to generate. It fits the engine's context and cache."""

    id: int
    prompt: list[int]  # Shared by the sequences of a request: do not change it.
    max_tokens: int
    _: KW_ONLY
    index: int = 0  # Which output of its request it is. Outputs share a seed, and must still differ.
    sampling: Sampling = Sampling()
    end_token_ids: frozenset[int] = frozenset()
    cache_salt: str = ""
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    context_logits: LogitsRows | None = None
    generation_logits: LogitsRows | None = None
    prompt_logits_start: int = 0  # The first position in `context_logits` and `prompt_logprobs`.
    adapter: AdapterSource | None = None  # Only for an engine that `takes_adapters`.
    # These two are for a `BlockMover` alone.
    keep_blocks: bool = False  # Once it has finished, its blocks stay until it is aborted.
    first_token: int | None = None  # Another engine has computed the prompt, and chosen this token.


class SequenceState(NamedTuple):
    """The fields of `tailrace.v1.RequestStats`."""

    id: int
    stage: str
    context_prefill_position: int
    num_generated_tokens: int
    scheduled: bool
    paused: bool


@dataclass(kw_only=True, slots=True)
class StepStats:
    """The engine's part of `tailrace.v1.IterationStats`."""

    active: int = 0
    queued: int = 0
    context_sequences: int = 0
    generation_sequences: int = 0
    context_tokens: int = 0
    preempted: int = 0
    used_blocks: int = 0
    new_blocks: int = 0  # This count and the next two run from the engine's start.
    reused_blocks: int = 0
    missed_blocks: int = 0
    device_memory: int = 0
    sequences: list[SequenceState] = field(default_factory=list)  # With enable_iter_req_stats only.


@dataclass(kw_only=True, slots=True)
class StepOutput:
    """What one step did. Keys, and `ids`, are sequence ids."""

    ids: list[int] = field(default_factory=list)  # Whose each of `tokens` is.
    tokens: list[int] = field(default_factory=list)
    started: list[int] = field(default_factory=list)  # Left the queue for the first time.
    # In the step of a sequence's first token: how many prompt tokens came from the cache.
    prefilled: dict[int, int] = field(default_factory=dict)
    # In the step of its last: the token from end_token_ids that ended it, or None at max_tokens.
    finished: dict[int, int | None] = field(default_factory=dict)
    failed: dict[int, BaseException] = field(default_factory=dict)
    # New rows, made by `logprob_rows`.
    logprobs: dict[int, LogprobRows] = field(default_factory=dict)
    prompt_logprobs: dict[int, LogprobRows] = field(default_factory=dict)
    kv_events: list[KvCacheEvent] = field(default_factory=list)  # The worker numbers them.
    stats: StepStats = field(default_factory=StepStats)
    # Those with a `first_token` that now have room for their prompts: the first position that each lacks.
    wanted: dict[int, int] = field(default_factory=dict)
    blocked: bool = False  # No step can do anything until some other call has been made, or `wake`.


class Engine(Protocol):
    """Chosen by `LLM(engine="module:Class")`.

    An engine with a prefix cache also has `reset_prefix_cache()`, after which its next step has a `created` event.
    One with processes of its own also has `close()`, which another thread calls as the worker shuts down.
    """

    info: EngineInfo

    def __init__(self, config: WorkerConfig, context: EngineContext) -> None:
        """Loads the model. Defaults that depend on neither model nor device are filled in."""

    def add(self, request: SequenceRequest) -> None:
        """Queues a sequence. A `RequestError` fails its request alone."""

    def abort(self, sequence_id: int) -> None:
        """Forgets an unfinished sequence at once. No later step mentions it."""

    def step(self) -> StepOutput:
        """Runs one batch. It is also called with nothing to run, for stats. Raising ends the worker."""


class BlockMover(Protocol):
    """What an engine adds for split prefill and decode. The bytes' layout is its own."""

    def export_size(self, tokens: int) -> int:
        """The bytes that stand for so many positions of a prompt."""

    def export_blocks(self, sequence_id: int, start: int, data: memoryview) -> None:
        """Writes what a finished `keep_blocks` sequence has of its prompt, from position `start` on."""

    def import_blocks(self, sequence_id: int, data: memoryview) -> None:
        """Hands a sequence what it `wanted`. The next step gives its first token."""
