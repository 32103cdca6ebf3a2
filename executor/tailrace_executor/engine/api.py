"""The interface between the worker and an engine. docs/engines.md has a small example.

The worker validates each request, splits it into one sequence for each output, and calls the engine from one
thread. The engine ends each sequence once, in a step's `finished` or `failed`, unless the worker aborts it.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tailrace_executor.engine.parallel.launcher import Launch
from tailrace_rpc.capabilities import Capability
from tailrace_rpc.logprobs import LogprobRows
from tailrace_rpc.v1.control_pb2 import WorkerConfig
from tailrace_rpc.v1.telemetry_pb2 import KvCacheEvent

# Marks both ends of the rows that an engine is handed. In every type of logits it is NaNs that no arithmetic gives.
_UNWRITTEN = bytes.fromhex("a5ffc3ffb6ffd2ff")


@dataclass(frozen=True, kw_only=True)
class EngineContext:
    """What the worker offers an engine."""

    # Tells the caller which stage a load has reached. Any thread may call it.
    report: Callable[[str], None] = lambda stage: None
    # Call it during a long step, so that the step does not count against `stall_timeout`.
    progress: Callable[[], None] = lambda: None
    # trace(name, function) wraps a function so that its calls show in the timeline. None with no timeline.
    trace: Callable[[str, Callable[..., Any]], Callable[..., Any]] | None = None
    # Ends the worker with the given cause, for a fault found outside a step. Any thread may call it.
    fail: Callable[[str], None] = lambda cause: None
    # Makes the worker call `step` again, after a step that was `blocked`. Any thread may call it.
    wake: Callable[[], None] = lambda: None
    # Set where torchrun, mpirun or srun has started the other tensor-parallel ranks.
    launch: Launch | None = None


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What an engine tells the worker about itself. Most of it reaches clients in `WorkerInfo`."""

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
    other_pids: tuple[int, ...] = ()  # Of the tensor-parallel ranks other than 0.
    # Identifies the model's weights and settings. Two workers exchange KV blocks only if theirs are equal.
    # Setting it also declares `Capability.KV_TRANSFER`.
    fingerprint: str = ""
    takes_adapters: bool = False  # The same as declaring `Capability.ADAPTERS`.
    # What the engine can do beyond greedy generation. The worker refuses a request that needs anything else.
    # None is for engines older than this field: they are taken to sample, penalize, ban tokens, and give logits
    # and logprobs.
    capabilities: Set[Capability] | None = None
    # The engine itself shares its batch between clients, by `SequenceRequest.client`, so the worker lets it see more
    # sequences than it can run. Any other engine has at most `max_batch_size` at a time, which the worker chooses.
    schedules_fairly: bool = False
    # The tokenizer's end-of-sequence token ends an output too, besides `end_token_ids`.
    ends_at_tokenizer_eos: bool = False
    quantization: str = ""  # Such as "int8". The worker refuses to start if that was asked for and this differs.
    kv_cache_dtype: str = ""  # Empty if it is `dtype`.
    cuda_graphs: bool = False
    speculation: str = ""  # A `decoding_type`. The worker refuses to start if one was asked for and this differs.
    # With `Capability.IMAGES`: the token that the model's processor repeats once for each of an image's embeddings.
    image_token_id: int | None = None
    hidden_size: int = 0  # With `Capability.HIDDEN_STATES`: the width of the output head's input.
    deterministic: bool = False  # The worker refuses to start if that was asked for and this is false.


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
    logprobs_mode: str = "raw"  # Or "processed", for the logprobs of the distribution that was sampled from.


class Steering(Protocol):
    """The limits on one sequence's next token, such as a grammar's. Apply them to its logits before all else."""

    @property
    def error(self) -> str:
        """Why no token is allowed, or empty. Fail the sequence with it."""

    def allowed(self) -> bytes | None:
        """None allows all. Otherwise token `i` is allowed if bit `i % 8` of byte `i // 8` is set."""

    def biases(self) -> tuple[NDArray[np.int64], NDArray[np.float32]] | None:
        """Token ids, and what to add to the logit of each. An id may come twice."""

    def accept(self, token: int) -> None:
        """Call it once with each token that the sequence gets."""

    def fork(self) -> "Steering":
        """A copy that can go on with other tokens, as for a beam."""

    def forced(self) -> list[int]:
        """The next tokens, as far as a grammar leaves no choice. They make a good draft."""


class BeamOptions(NamedTuple):
    """See `tailrace.v1.SamplingParams`, where the width is `best_of`."""

    width: int
    length_penalty: float = 0.0
    early_stopping: int = 1


@dataclass(slots=True)
class EditableLogits:
    """Shared memory for one row of float32 logits, which the caller edits before each of a sequence's tokens.

    Write the row, clear `is_edited`, and list the sequence in `StepOutput.to_edit`. Go on with the other sequences
    until the worker has set `is_edited`, and then sample from what the row holds.
    """

    memory: memoryview
    is_edited: bool = False


class LogitsRows:
    """Room in shared memory for rows of logits, written in order. After a weight update, a prompt may begin anew."""

    def __init__(self, memory: memoryview, row_bytes: int, dtype: str = "float32") -> None:
        self.dtype = dtype  # torch's name for it, such as "bfloat16".
        self.memory = memory
        self.row_bytes = row_bytes
        self.filled_bytes = 0
        self._marked: list[slice] = []  # Where `_UNWRITTEN` was put, and `count_written` has yet to look.

    @property
    def is_full(self) -> bool:
        return self.filled_bytes == len(self.memory)

    def next_rows(self, count: int) -> memoryview:
        """The memory of the next `count` rows.

        Fill it before the step that gives their token returns. Never touch it once the sequence has ended.
        """
        start = self.filled_bytes
        self.filled_bytes += count * self.row_bytes
        assert self.filled_bytes <= len(self.memory)
        if self.filled_bytes - start >= len(_UNWRITTEN):
            for mark in (start, self.filled_bytes - len(_UNWRITTEN)):
                self._marked.append(slice(mark, mark + len(_UNWRITTEN)))
                self.memory[self._marked[-1]] = _UNWRITTEN
        return self.memory[start : self.filled_bytes]

    def count_written(self, due: int | None = None) -> int | None:
        """For the worker: how many rows were handed out, or None if the engine has left some of them unwritten.

        Only the first `due` rows need be written yet, if that is given.
        """
        stop = self.filled_bytes if due is None else due * self.row_bytes
        marked, self._marked = self._marked, [mark for mark in self._marked if mark.stop > stop]
        if any(self.memory[mark] == _UNWRITTEN for mark in marked if mark.stop <= stop):
            return None
        return self.filled_bytes // self.row_bytes


class AdapterSource(NamedTuple):
    """Where to find a LoRA adapter."""

    name: str
    path: str  # A folder, or a Hugging Face name.


@dataclass(frozen=True, kw_only=True, eq=False)
class PromptImage:
    """One image of a prompt, after the model's own processor."""

    digest: bytes  # A SHA-256. Images with the same digest have the same `inputs`.
    # The positions in the prompt that take its embeddings, in order. There may be text between them.
    positions: list[int]
    # What the image processor gives for a batch of this image alone, such as `pixel_values` and `image_grid_thw`.
    inputs: Mapping[str, NDArray[Any]]


@dataclass(slots=True)
class SequenceRequest:
    """One output to generate. The worker has checked that it fits the engine's context and KV cache."""

    id: int
    prompt: list[int]  # Shared by the sequences of a request: do not change it.
    max_tokens: int
    _: KW_ONLY
    index: int = 0  # Which of its request's `n` outputs it is. They share a seed, so mix this in to tell them apart.
    sampling: Sampling = Sampling()
    end_token_ids: frozenset[int] = frozenset()
    cache_salt: str = ""
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    context_logits: LogitsRows | None = None
    generation_logits: LogitsRows | None = None
    prompt_logits_start: int = 0  # The first position in `context_logits` and `prompt_logprobs`.
    adapter: AdapterSource | None = None
    # Context-only, so `max_tokens` is 1: after it has finished, keep its blocks until it is aborted.
    keep_blocks: bool = False
    # Generation-only: another engine has computed the prompt, and chosen this token. See `StepOutput.wanted`.
    first_token: int | None = None
    client: int = 0  # The same for all of one client's sequences that are in the engine.
    steering: Steering | None = None
    # If its request has several outputs, the id of output 0. An engine may compute their prompt once.
    group: int | None = None
    # The outputs of a group share one search, and output `index` is the beam of that rank. The worker adds them all
    # between two steps, and aborts them all together.
    beam_search: BeamOptions | None = None
    editable_logits: EditableLogits | None = None
    images: tuple[PromptImage, ...] = ()  # In the order of their positions.
    # The output head's input, row for row with `context_logits` and `generation_logits`, whether or not those are set.
    context_hidden_states: LogitsRows | None = None
    generation_hidden_states: LogitsRows | None = None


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
    # Speculative decoding: the sequences that had a draft, its tokens, those that were right, and the time to draft.
    drafted_sequences: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    draft_seconds: float = 0.0
    # These three are totals since the engine started.
    new_blocks: int = 0
    reused_blocks: int = 0
    missed_blocks: int = 0
    device_memory: int = 0
    sequences: list[SequenceState] = field(default_factory=list)  # With enable_iter_req_stats only.


@dataclass(kw_only=True, slots=True)
class StepOutput:
    """What one step did. The dicts are keyed by sequence id."""

    ids: list[int] = field(default_factory=list)  # The sequence id of each of `tokens`.
    tokens: list[int] = field(default_factory=list)
    started: list[int] = field(default_factory=list)  # Sequences that left the queue for the first time.
    # Sequences that got their first token, with how many of their prompt tokens came from the cache.
    prefilled: dict[int, int] = field(default_factory=dict)
    # Sequences that got their last token, with the end token that stopped each, or None at `max_tokens`.
    finished: dict[int, int | None] = field(default_factory=dict)
    failed: dict[int, BaseException] = field(default_factory=dict)
    # New rows, made by `logprob_rows`.
    logprobs: dict[int, LogprobRows] = field(default_factory=dict)
    prompt_logprobs: dict[int, LogprobRows] = field(default_factory=dict)
    kv_events: list[KvCacheEvent] = field(default_factory=list)  # The worker sets their `event_id`.
    stats: StepStats = field(default_factory=StepStats)
    # Sequences with a `first_token` that now have blocks for their prompts, with the first position that each
    # lacks. The worker fetches the keys and values from there on, and calls `import_blocks`.
    wanted: dict[int, int] = field(default_factory=dict)
    to_edit: list[int] = field(default_factory=list)  # Sequences whose `editable_logits` now have a new row.
    # No sequence can advance. The worker sleeps until it has called another method or has an edit, or until
    # `context.wake` is called.
    blocked: bool = False
    weight_version: int = 0  # Of the weights that made this step's results: the last given to `update_weights`.


class Engine(Protocol):
    """Chosen by `LLM(engine="module:Class")`.

    An engine with a prefix cache also has `reset_prefix_cache()`, after which its next step has a `created` event.
    One with processes of its own also has `close()`, which another thread calls as the worker shuts down.
    """

    info: EngineInfo

    def __init__(self, config: WorkerConfig, context: EngineContext) -> None:
        """Loads the model. `config` has the defaults that depend on neither model nor device filled in."""

    def add(self, request: SequenceRequest) -> None:
        """Queues a sequence. A `RequestError` fails its request alone."""

    def abort(self, sequence_id: int) -> None:
        """Forgets an unfinished sequence at once. No later step mentions it."""

    def step(self) -> StepOutput:
        """Runs one batch. It is also called with nothing to run, for stats. Raising ends the worker."""


class WeightTensor(NamedTuple):
    """One tensor of a weight update."""

    name: str
    dtype: str  # torch's name for it, such as "bfloat16".
    shape: Sequence[int]
    data: memoryview  # Its bytes, in row-major order. They stay valid until `update_weights` has returned.


class SleepPart(StrEnum):
    """Memory that an engine can give back."""

    KV_CACHE = "kv_cache"
    WEIGHTS = "weights"


class Trainable(Protocol):
    """The methods that `Capability.WEIGHT_UPDATES` needs.

    The worker calls `update_weights` and `sleep` only on a paused engine that `is_settled`, and none of whose sequences
    has `keep_blocks` or still waits to import blocks. A `RequestError` from any method fails that call alone.
    """

    @property
    def is_settled(self) -> bool:
        """Whether a paused engine has given every token that it has computed logits for."""

    def set_paused(self, paused: bool) -> None:
        """While it is paused, `step` starts no forward pass."""

    def check_weights(self, source: Sequence[WeightTensor] | str) -> Any:
        """Takes tensors or a folder of safetensors, changes nothing, and returns the argument of `update_weights`."""

    def update_weights(self, checked: Any, version: int) -> None:
        """Wakes the weights if they sleep, resets the prefix cache, and changes `info.fingerprint`.

        Unfinished sequences are computed again with the new weights.
        """

    def sleep(self, parts: Set[SleepPart]) -> None:
        """The engine stays paused until all parts are awake. Unfinished sequences are computed again then."""

    def wake_up(self, parts: Set[SleepPart]) -> None:
        """A part that is awake already is left alone."""


class BlockMover(Protocol):
    """The methods that `Capability.KV_TRANSFER` needs. The layout of the bytes is up to the engine."""

    def export_size(self, tokens: int) -> int:
        """How many bytes `export_blocks` writes for this many positions of a prompt."""

    def export_blocks(self, sequence_id: int, start: int, data: memoryview) -> None:
        """Writes the keys and values of a finished `keep_blocks` sequence's prompt, from position `start` on."""

    def import_blocks(self, sequence_id: int, data: memoryview) -> None:
        """Stores exported bytes for a sequence that was in `wanted`. The next step gives its first token."""
