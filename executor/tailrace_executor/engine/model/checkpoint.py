"""All contact with transformers: finding, loading and calling a stock model, and loading its tokenizer."""

import contextlib
import functools
import hashlib
import io
import json
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import huggingface_hub
import torch
import transformers
from huggingface_hub.errors import HFValidationError
from torch import Tensor
from tqdm.auto import tqdm
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from tailrace_executor.memory import format_bytes
from tailrace_rpc.errors import LoadError, describe
from tailrace_rpc.v1.control_pb2 import WorkerConfig

VERSION: str = transformers.__version__
# (query, key, value, scaling, window, softcap, sinks), on [tokens, heads, size].
Attend = Callable[[Tensor, Tensor, Tensor, float, int | None, float | None, Tensor | None], Tensor]
_LINEARS = (torch.nn.Linear, Conv1D)
_LLAMA_SHAPE = ("llama", "mistral", "qwen2", "qwen3")
_INCIDENTAL = ("_name_or_path", "transformers_version")

if "TRANSFORMERS_VERBOSITY" not in os.environ:
    transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def _attention_hook(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """transformers builds no mask for an implementation that it does not know, so none is used."""
    scaling = options.get("scaling") or query.shape[-1] ** -0.5
    q, k, v = (part[0].transpose(0, 1) for part in (query, key, value))
    attend: Attend = options["tailrace_attend"]
    output = attend(q, k, v, scaling, options.get("sliding_window"), options.get("softcap"), options.get("s_aux"))
    return output[None], None


AttentionInterface.register("tailrace", _attention_hook)


def _hub_options(config: WorkerConfig) -> dict[str, Any]:
    return {"revision": config.revision or None, "trust_remote_code": config.trust_remote_code}


@contextlib.contextmanager
def _naming(what: str, source: str) -> Iterator[None]:
    """Turns the libraries' long errors into one that says what could not be loaded."""
    try:
        yield
    except (OSError, ValueError, KeyError) as error:
        cause = describe(error).splitlines()[0]
        if isinstance(error, OSError | HFValidationError) and not os.path.exists(source):
            cause = f"it is no folder, and the Hugging Face Hub did not supply it ({cause})"
        raise LoadError(f"cannot load {what} {source!r}: {cause}") from error


class Checkpoint:
    """What can be known of a model before its weights are read."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self.name = config.model
        with _naming("model", config.model):
            if os.path.isdir(config.model) and not os.path.exists(os.path.join(config.model, "config.json")):
                raise FileNotFoundError("the folder has no config.json")
            self._model_config = AutoConfig.from_pretrained(config.model, **_hub_options(config))
        self.model_type: str = self._model_config.model_type
        try:
            with torch.device("meta"):
                outline = AutoModelForCausalLM.from_config(
                    self._model_config, trust_remote_code=config.trust_remote_code
                )
        except ValueError as error:
            cause = describe(error).splitlines()[0]
            raise self.refusal(f"transformers cannot build it as a causal language model ({cause})") from error
        self.outline = outline
        self.parameters = sum(parameter.numel() for parameter in outline.parameters())
        self.has_attention_hook = bool(outline.is_backend_compatible())

        text = self._model_config.get_text_config()
        self.dtype: torch.dtype = getattr(self._model_config, "dtype", None) or torch.float32
        self.num_layers: int = getattr(text, "num_hidden_layers", 0)
        self.heads: int = getattr(text, "num_attention_heads", 1)
        self.kv_heads: int = getattr(text, "num_key_value_heads", None) or self.heads
        self.tp_plan: dict[str, str] = self._model_config.base_model_tp_plan or {}
        self.context_length: int | None = getattr(text, "max_position_embeddings", None)
        self.sliding_window: int | None = getattr(text, "sliding_window", None)
        uniform = "sliding_attention" if self.sliding_window else "full_attention"
        self.layer_types: list[str] = getattr(text, "layer_types", None) or [uniform] * self.num_layers
        rope = getattr(text, "rope_parameters", None) or {}
        by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
        self.rope: list[dict[str, Any]] = by_layer_type or [rope]

    def multiplied_weights(self) -> tuple[int, int]:
        """How many weights the linear layers have: all but the output head, and the head."""
        sizes = [module.weight.numel() for module in self.outline.modules() if type(module) in _LINEARS]
        head = self.outline.get_output_embeddings().weight.numel()
        return sum(sizes) - head, head

    def adaptable_linears(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each linear layer that sees every row of a step."""
        head = self.outline.get_output_embeddings()
        return {
            name: (len(weight := _weights(module).weight), weight.shape[1])
            for name, module in self.outline.named_modules()
            if type(module) in _LINEARS and module is not head and ".experts." not in name
        }

    def refusal(self, reason: str) -> LoadError:
        return LoadError(f"{self._config.model!r} has the unsupported architecture {self.model_type!r}: {reason}")

    def load(self, dtype: torch.dtype, device: torch.device, report: Callable[[str], None]) -> "Model":
        config = self._config
        with _naming("model", config.model):
            if not os.path.isdir(config.model):
                _download_weights(config, report)
            report("loading weights")
            module, loading = AutoModelForCausalLM.from_pretrained(
                config.model,
                dtype=dtype,
                attn_implementation="eager",
                output_loading_info=True,
                **_hub_options(config),
            )
        if missing := sorted(loading["missing_keys"]):  # transformers would leave them random.
            raise LoadError(f"the checkpoint of {config.model!r} lacks {len(missing)} weights, such as {missing[0]}")
        return Model(module.to(device).eval().requires_grad_(False))


def _download_weights(config: WorkerConfig, report: Callable[[str], None]) -> None:
    """Only for the sake of progress: `from_pretrained` fetches whatever this leaves, and reports errors."""

    class Progress(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, name: str = "", **options: Any) -> None:
            options.update(file=io.StringIO(), disable=False)
            super().__init__(*args, **options)

        def display(self, msg: str | None = None, pos: int | None = None) -> bool:
            if self.unit == "B" and self.total and 0 < self.n < self.total:  # A full bar is shown again when collected.
                report(f"downloading weights, {format_bytes(self.n)} of {format_bytes(self.total)}")
            return True

    for name in ("model.safetensors", "model.safetensors.index.json"):
        if isinstance(
            huggingface_hub.try_to_load_from_cache(config.model, name, revision=config.revision or None), str
        ):
            return
    report("downloading weights")
    with contextlib.suppress(Exception):
        huggingface_hub.snapshot_download(
            config.model,
            revision=config.revision or None,
            allow_patterns="model*.safetensors",
            tqdm_class=Progress,
        )


class Weights(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None


class LlamaLayer(NamedTuple):
    qkv: list[Weights]
    out: Weights
    gate_up: list[Weights]
    down: Weights
    norms: list[Tensor | None]  # Before attention, before the MLP, of each query head, of each key head.
    epsilon: float


# A layer's linears, in the order of `qkv`, `out`, `gate_up` and `down`.
_LLAMA_LINEARS = (*(f"self_attn.{each}_proj" for each in "qkvo"), "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")


def llama_linear_names(layer: int) -> list[str]:
    return [f"model.layers.{layer}.{name}" for name in _LLAMA_LINEARS]


class LlamaParts(NamedTuple):
    embed: Callable[[Tensor], Tensor]
    rotation: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    layers: Iterator[LlamaLayer]
    norm: Callable[[Tensor], Tensor]
    head: Weights


def _weights(linear: Any) -> Weights:
    linear = getattr(linear, "part", linear)  # This rank's, where the layer is split.
    return Weights(linear.weight.T if type(linear) is Conv1D else linear.weight, linear.bias)


def _llama_layer(layer: Any) -> LlamaLayer:
    attention, mlp = layer.self_attn, layer.mlp
    norms = [layer.input_layernorm, layer.post_attention_layernorm]
    norms += [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
    return LlamaLayer(
        [_weights(linear) for linear in (attention.q_proj, attention.k_proj, attention.v_proj)],
        _weights(attention.o_proj),
        [_weights(mlp.gate_proj), _weights(mlp.up_proj)],
        _weights(mlp.down_proj),
        [None if norm is None else norm.weight for norm in norms],
        layer.input_layernorm.variance_epsilon,
    )


class Model:
    """A stock `AutoModelForCausalLM`, whose attention is handed in with each call."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.dtype: torch.dtype = module.dtype
        end = getattr(module.generation_config, "eos_token_id", None)
        self.vocab_size: int = module.config.get_text_config().vocab_size
        # A small model often inherits an end token that its vocabulary does not reach.
        self.end_token_ids = tuple(
            each for each in ([end] if isinstance(end, int) else end or ()) if 0 <= each < self.vocab_size
        )
        module.set_attn_implementation("tailrace")

    @property
    def device(self) -> torch.device:
        device: torch.device = self.module.device
        return device

    def fingerprint(self) -> str:
        """Tells models apart by their settings and a checksum of each row of weights, whatever they are called."""
        settings = {name: value for name, value in self.module.config.to_dict().items() if name not in _INCIDENTAL}
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
        for weight in self.module.parameters():
            kind = {1: torch.int8, 2: torch.int16}.get(weight.element_size(), torch.int32)
            # Sums of bits wrap exactly, in any order. Hashing every byte would take as long as the load.
            digest.update(torch.atleast_2d(weight).view(kind).sum(-1, dtype=kind).cpu().numpy().tobytes())
        return digest.hexdigest()[:32]

    def forward(self, tokens: list[int], positions: list[int], rows: list[int], attend: Attend) -> Tensor:
        """float32 logits for the given rows of a packed step."""
        output = self.module(
            input_ids=torch.tensor([tokens], device=self.device),
            position_ids=torch.tensor([positions], device=self.device),
            logits_to_keep=torch.tensor(rows, dtype=torch.long, device=self.device),
            use_cache=False,
            tailrace_attend=attend,
        )
        logits: Tensor = output.logits[0].float()
        return logits

    def replace_linears(self, make: Callable[[Weights], torch.nn.Module]) -> None:
        for parent in [module for module in self.module.modules() if module._modules]:
            for name in list(parent._modules):
                if type(linear := getattr(parent, name)) in _LINEARS:
                    setattr(parent, name, make(_weights(linear)))

    def take_apart(self) -> LlamaParts | None:
        """For a model of the Llama shape. It lets go of each layer that is read, and cannot run afterwards."""
        module = self.module
        stock = type(module).__module__.startswith("transformers.models.")
        if not (stock and module.config.model_type in _LLAMA_SHAPE and module.config.hidden_act == "silu"):
            return None
        body = module.model
        layers = (_llama_layer(body.layers.pop(0)) for _ in range(len(body.layers)))
        return LlamaParts(body.embed_tokens, body.rotary_emb, layers, body.norm, _weights(module.lm_head))

    def forward_alone(self, sequences: list[list[int]]) -> Tensor:
        """Every row of logits for sequences of one length, unpacked, by the model's own attention and masks."""
        self.module.set_attn_implementation("eager")
        try:
            output = self.module(input_ids=torch.tensor(sequences, device=self.device), use_cache=False)
        finally:
            self.module.set_attn_implementation("tailrace")
        logits: Tensor = output.logits.float()
        return logits


class Tokenizer:
    def __init__(self, source: str, config: WorkerConfig) -> None:
        options = _hub_options(config) | ({} if source == config.model else {"revision": None})
        with _naming("tokenizer", source):
            self._tokenizer = AutoTokenizer.from_pretrained(source, **options)
        # For a folder with no tokenizer files, transformers makes one up from special tokens alone.
        if not hasattr(self._tokenizer, "backend_tokenizer") or len(self._tokenizer) <= len(
            self._tokenizer.added_tokens_decoder
        ):
            raise LoadError(
                f"{source!r} has no tokenizer that the `tokenizers` library can run; "
                "name one with tokenizer=, or pass skip_tokenizer_init=True"
            )
        self.source = source
        self.has_chat_template = bool(self._tokenizer.chat_template)
        self.backend = self._tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()

    @functools.cached_property
    def longest_token(self) -> int:
        """No token stands for more characters than this."""
        return max(map(len, self.backend.get_vocab()))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call is the one that lets go of the GIL.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def render_chat(
        self, messages: list[dict[str, Any]], add_generation_prompt: bool, variables: dict[str, Any]
    ) -> str:
        # A request must not bring a template of its own: that would be code.
        template = self._tokenizer.get_chat_template(None, variables.get("tools"))
        text: str = self._tokenizer.apply_chat_template(
            messages,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            **variables,
        )
        return text
