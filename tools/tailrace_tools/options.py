"""Flags that several commands share."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click

from tailrace import LLM, GuidedDecodingParams, SamplingParams
from tailrace._config import adapters_by_name, worker_config
from tailrace_rpc.auth.keys import KEY_FILE_VARIABLE, load_key
from tailrace_rpc.control.channel import Channel
from tailrace_rpc.limits import MAX_BEAM_WIDTH, MAX_GRAMMAR_BYTES, MAX_N
from tailrace_rpc.v1.control_pb2 import WorkerConfig
from tailrace_tools.output_files import write_file

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_ADDRESS = "127.0.0.1:50051"
FILE_PATH = click.Path(dir_okay=False, path_type=Path)

# One flag for each option of LLM and its configs. A flag that is not given leaves the worker's default.
_WORKER_FLAGS: list[tuple[str, type, str]] = [
    ("tokenizer", str, "A tokenizer other than the model's."),
    ("skip_tokenizer_init", bool, "Load no tokenizer: token ids in, token ids out."),
    ("trust_remote_code", bool, "Let the model's repository run its own code."),
    ("tool_call_parser", str, "How the model writes tool calls, such as hermes. Default: from its chat template."),
    ("revision", str, "A branch, tag or commit of the model."),
    ("dtype", str, "auto, float32, bfloat16 or float16."),
    ("quantization", str, "int8 or int4: quantize the weights as they are loaded."),
    ("device", str, "auto, cpu, cuda or cuda:N."),
    ("kernels", str, "auto, torch, triton, or a CPU build such as portable, avx2 or avx512."),
    ("enforce_eager", bool, "On CUDA, capture no CUDA graphs."),
    ("disable_overlap_scheduler", bool, "On CUDA, wait for each step before scheduling the next."),
    ("deterministic", bool, "Make a token's logits depend on nothing but its prefix, bit for bit."),
    ("speculation", str, "Speculative decoding: ngram, or drafttarget, which --speculative-model implies."),
    ("speculative_model", str, "A smaller model that drafts tokens for this one."),
    ("draft_quantization", str, "int8 or int4: quantize --speculative-model as it is loaded."),
    ("max_draft_len", int, "The longest draft of speculative decoding."),
    ("max_draft_concurrency", int, "Make no drafts while more sequences than this are decoding."),
    ("max_matching_ngram_size", int, "The longest run of tokens that ngram speculation looks up."),
    ("is_use_oldest", bool, "Let ngram speculation draft from a run's first place, and not its latest."),
    ("engine", str, "A custom engine, as module:Class."),
    ("tensor_parallel_size", int, "The number of tensor-parallel ranks."),
    ("max_batch_size", int, "The most sequences in one step."),
    ("max_num_tokens", int, "The most tokens in one step."),
    ("max_seq_len", int, "The most tokens in a prompt and its output together."),
    ("max_input_len", int, "The most tokens in a prompt."),
    ("enable_chunked_prefill", bool, "Spread long prompts over steps (the default)."),
    ("kv_cache_max_tokens", int, "The KV cache's capacity, in tokens."),
    ("kv_cache_dtype", str, "The KV cache's type: auto, float32, bfloat16 or float16."),
    ("free_gpu_memory_fraction", float, "The KV cache's share of free CUDA memory."),
    ("tokens_per_block", int, "Tokens in a block of the KV cache."),
    ("enable_block_reuse", bool, "Reuse cached prefixes (the default)."),
    ("event_buffer_max_size", int, "How many KV cache events to retain; 0 turns them off."),
    ("enable_iter_perf_stats", bool, "Record stats for each step (the default)."),
    ("enable_iter_req_stats", bool, "Add each request's state to the stats."),
    ("iter_stats_max_iterations", int, "How many steps' stats to retain."),
    ("num_postprocess_workers", int, "Processes that detokenize; with 0, the engine loop does it."),
    ("postprocess_tokenizer_dir", str, "A tokenizer for outputs only. Default: the one for prompts."),
    ("trace", str, "Write a Perfetto timeline to this file."),
    ("max_queued_requests", int, "The most unfinished requests that one client may have."),
    ("max_queued_outputs", int, "The most outputs in one client's unfinished requests."),
    ("max_queued_tokens", int, "The most prompt tokens in one client's unfinished requests."),
    ("max_total_queued_requests", int, "The most unfinished requests of all clients together."),
    ("max_total_queued_outputs", int, "The most outputs in all clients' unfinished requests."),
    ("max_total_queued_tokens", int, "The most prompt tokens in all clients' unfinished requests."),
    ("max_logits_bytes", int, "The most bytes of logits reserved for one client's unfinished requests."),
    ("max_pixel_bytes", int, "The most bytes of processed images in all clients' unfinished requests."),
    ("max_unread_bytes", int, "The most bytes of results that one client may leave unread."),
    ("stall_timeout", float, "Seconds without progress before the worker counts as stuck."),
    ("kv_events_endpoint", str, "Publish KV events in vLLM's format here, such as tcp://127.0.0.1:5557."),
    ("kv_events_replay_endpoint", str, "Where to bind the replay socket for --kv-events-endpoint."),
    ("kv_events_topic", str, "The zmq topic for --kv-events-endpoint."),
    ("enable_lora", bool, "Accept requests that name a LoRA adapter (the default)."),
    ("max_lora_rank", int, "The highest rank that a LoRA adapter may have."),
    ("max_loras", int, "The most LoRA adapters in use at once."),
    ("max_cpu_loras", int, "The most LoRA adapters kept loaded, including those in use."),
    ("transfer_backend", str, "What carries KV blocks between workers: torch or ucx."),
    ("transfer_host", str, "This host's address for other workers. KV blocks travel unencrypted."),
    ("transfer_timeout", float, "Seconds that a transfer waits for its peer."),
    ("transfer_tls_ca", str, "A file of certificates to trust when a context worker serves TLS."),
    ("lease_timeout", float, "Seconds that a context worker keeps KV blocks for a generation worker to pull."),
]
# The flags are flat, but `LLM` takes some of them inside these configs. Each lists the flags that are renamed.
NESTED_FLAGS = {
    "kv_cache_config": {"max_tokens": "kv_cache_max_tokens", "dtype": "kv_cache_dtype"},
    "lora_config": {},
    "speculative_config": {
        "decoding_type": "speculation",
        "quantization": "draft_quantization",
        "max_concurrency": "max_draft_concurrency",
    },
}
_ALIASES = {"free_gpu_memory_fraction": ["--kv-cache-free-gpu-mem-fraction"], "tensor_parallel_size": ["--tp"]}


def apply_decorators(command: F, *decorators: Callable[[F], F]) -> F:
    """Applies the decorators as if they were written above `command`, in this order."""
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def worker_flags(command: F) -> F:
    """Adds the flags that configure a worker. Pass their values to `start_llm` or `config_from_flags`."""

    def option(name: str, kind: type, help_text: str) -> Callable[[F], F]:
        flag = "--" + name.replace("_", "-")
        if kind is not bool:
            return click.option(flag, *_ALIASES.get(name, ()), name, type=kind, help=help_text)
        opposite = "/" + flag.replace("enable", "disable") if name.startswith("enable_") else ""
        return click.option(flag + opposite, name, is_flag=True, default=None, help=help_text)

    help_text = "A custom post-processor that requests can pick by NAME. Repeat the flag for more."
    post_processors = click.option(
        "--post-processor", "post_processors", multiple=True, metavar="NAME=MODULE:FUNCTION", help=help_text
    )
    help_text = "A LoRA adapter that any client can pick by NAME. Repeat the flag for more."
    adapters = click.option("--lora-dir", multiple=True, metavar="[NAME=]PATH", help=help_text)
    help_text = "A fixed length of drafts, for batches up to this size. Repeat the flag for more."
    schedule = click.option("--draft-len-schedule", multiple=True, metavar="BATCH=LENGTH", help=help_text)
    return apply_decorators(command, *(option(*entry) for entry in _WORKER_FLAGS), post_processors, adapters, schedule)


def llm_arguments(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Turns the `worker_flags` that the user gave into keyword arguments for `LLM`."""
    given = {name: flags[name] for name, *_ in _WORKER_FLAGS if flags[name] is not None}
    for entry in flags["post_processors"]:
        name, equals, reference = entry.partition("=")
        if not equals:
            raise click.UsageError(f"--post-processor takes NAME=MODULE:FUNCTION, not {entry!r}")
        given.setdefault("post_processors", {})[name] = reference
    for entry in flags["lora_dir"]:
        name, equals, path = entry.partition("=")
        has_name = equals and "/" not in name  # Otherwise any "=" is part of the path.
        named = {name: path} if has_name else adapters_by_name([entry])
        adapters = given.setdefault("lora_dir", {})
        for name, path in named.items():
            if name in adapters and adapters[name] != path:
                raise click.UsageError(f"--lora-dir gives two adapters the name {name!r}; use NAME=PATH")
            adapters[name] = path
    for entry in flags["draft_len_schedule"]:
        batch, _, length = entry.partition("=")
        if not (batch.isdecimal() and length.isdecimal()):
            raise click.UsageError(f"--draft-len-schedule takes BATCH=LENGTH, such as 4=8, not {entry!r}")
        given.setdefault("draft_len_schedule", {})[int(batch)] = int(length)
    for option, renamed in NESTED_FLAGS.items():
        message = getattr(WorkerConfig(), option)
        flag_names = {name: renamed.get(name, name) for name in message.DESCRIPTOR.fields_by_name}
        fields = {name: given.pop(flag) for name, flag in flag_names.items() if flag in given}
        if fields:
            given[option] = fields
    return given


def config_from_flags(model: str, flags: Mapping[str, Any]) -> WorkerConfig:
    if (flags["engine"] or flags["post_processors"]) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # Unlike `python -m`, a console script does not import from this folder.
    try:
        return worker_config({"model": model, **llm_arguments(flags)})
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def keep_earlier_trace(flags: Mapping[str, Any]) -> None:
    """Call it before starting a worker on this host. The worker empties its trace file as it begins to load."""
    if flags["trace"] and (path := Path(flags["trace"]).expanduser()).is_file():
        write_file(path, b"")


def start_llm(model: str, flags: Mapping[str, Any], key_file: str | None = None) -> LLM:
    config_from_flags(model, flags)  # Called only so that a bad flag is reported as a usage error.
    keep_earlier_trace(flags)
    return LLM(model, key_file=key_file, **llm_arguments(flags))


def key_file_flag(command: F) -> F:
    help_text = f"Default: ${KEY_FILE_VARIABLE}, or else your own key, which is made on first use."
    return click.option("--key-file", metavar="FILE", help=help_text)(command)


def connection_flags(command: F) -> F:
    return apply_decorators(
        command,
        key_file_flag,
        click.option("--tls", is_flag=True, help="Use TLS, trusting the system's certificate authorities."),
        click.option("--tls-ca", metavar="FILE", help="Use TLS, trusting the certificates in this file."),
    )


def model_flags(command: F) -> F:
    """For a command that starts a worker, or connects to one. With `worker_flags`, they are what `open_llm` reads."""
    return apply_decorators(
        command,
        click.option("--model", help=f"A Hugging Face model name, a folder or a GGUF file. Default: {DEFAULT_MODEL}."),
        click.option("--connect", metavar="HOST:PORT", help="Use a running worker, rather than start one."),
        connection_flags,
    )


def sampling_flags(max_tokens: int | None) -> Callable[[F], F]:
    return lambda command: apply_decorators(
        command,
        click.option("--max-tokens", type=click.IntRange(1, 2**31 - 1), default=max_tokens, show_default=True),
        click.option("--temperature", type=float, help="Sample at this temperature. Default: greedy decoding."),
        click.option("--top-k", type=int),
        click.option("--top-p", type=float),
        click.option("--seed", type=int),
        click.option("--json-schema", type=click.File("rb"), help="Allow only JSON that fits the schema in this file."),
        click.option("--regex", help="Allow only a match of this regular expression."),
        click.option("--choice", multiple=True, help="Allow only this text. Repeat the flag for each."),
        click.option(
            "--best-of", type=click.IntRange(1, MAX_N), help="Sample this many outputs, and keep the likeliest."
        ),
        click.option("--beam-width", type=click.IntRange(1, MAX_BEAM_WIDTH), help="Search with this many beams."),
        click.option("--length-penalty", type=float, help="For either: divide logprobs by length to this power."),
    )


def sampling_from_flags(flags: Mapping[str, Any]) -> SamplingParams:
    guides = {"regex": flags["regex"], "choice": flags["choice"] or None}
    if file := flags["json_schema"]:
        try:
            data = file.read(4 * MAX_GRAMMAR_BYTES + 1)
            if len(data) > 4 * MAX_GRAMMAR_BYTES:
                raise ValueError(f"it has more than {4 * MAX_GRAMMAR_BYTES} bytes")
            guides["json"] = json.dumps(json.loads(data), ensure_ascii=False)
        except (ValueError, RecursionError) as error:
            raise click.UsageError(f"{file.name} is no JSON schema: {error}") from None
    if sum(guide is not None for guide in guides.values()) > 1:
        raise click.UsageError("give only one of --json-schema, --regex and --choice")
    names = ("max_tokens", "temperature", "top_k", "top_p", "seed", "best_of", "length_penalty")
    options = {name: flags[name] for name in names}
    if flags["beam_width"] is not None:
        if flags["best_of"] is not None:
            raise click.UsageError("give only one of --best-of and --beam-width")
        options |= {"use_beam_search": True, "best_of": flags["beam_width"]}
    return SamplingParams(guided_decoding=GuidedDecodingParams(**guides), **options)


def check_connect_flags(flags: Mapping[str, Any]) -> None:
    """For a command that can start a worker or `--connect` to one: refuses the flags that it would ignore."""
    if not flags["connect"]:
        if flags["connect"] is not None:
            raise click.UsageError("--connect needs HOST:PORT, and is empty")
        if flags["tls"] or flags["tls_ca"]:
            raise click.UsageError("--tls and --tls-ca go with --connect")
        return
    names = ["model", *(name for name, *_ in _WORKER_FLAGS), "post_processors", "lora_dir", "draft_len_schedule"]
    spellings = {
        each.name: "/".join([each.opts[0], *each.secondary_opts]) for each in click.get_current_context().command.params
    }
    if given := [spellings[name] for name in names if flags[name] not in (None, ())]:
        raise click.UsageError(
            f"with --connect, the running worker has its model and options already; drop {', '.join(given)}"
        )


def open_llm(flags: Mapping[str, Any]) -> LLM:
    """Connects to the worker that `--connect` names, or else starts one."""
    if flags["connect"]:
        return LLM.connect(flags["connect"], key_file=flags["key_file"], tls=flags["tls_ca"] or flags["tls"])
    return start_llm(flags["model"] or DEFAULT_MODEL, flags, key_file=flags["key_file"])


def file_or_stdout(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    """The callback of a flag for which `-` means standard output, as no value does."""
    return None if path == Path("-") else path


def worker_address(command: F) -> F:
    """Adds the ADDRESS argument and the connection flags: together, the arguments of `open_channel`."""
    return click.argument("address", default=DEFAULT_ADDRESS)(connection_flags(command))


@contextmanager
def open_channel(address: str, key_file: str | None, tls: bool, tls_ca: str | None) -> Iterator[Channel]:
    with closing(Channel(address, load_key(key_file), tls_ca or tls)) as channel:
        channel.hello()
        yield channel
