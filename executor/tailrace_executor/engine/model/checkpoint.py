"""Finds a Hugging Face checkpoint or a GGUF file, reads its configuration, and lists its tensors."""

import glob
import os
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.utils import ADAPTER_CONFIG_NAME, is_peft_available

from tailrace_executor.engine.model.files.download import download_weights, progress_bar
from tailrace_executor.engine.model.files.stored_tensors import StoredTensor, find_file, list_tensors
from tailrace_executor.engine.model.formats import take_format
from tailrace_executor.engine.model.formats.format import Format
from tailrace_executor.engine.model.formats.gguf import Gguf
from tailrace_executor.engine.model.mixers import Mixers
from tailrace_executor.engine.model.stock_model import is_linear, text_modules, weights_of
from tailrace_executor.engine.model.towers.families import FAMILIES
from tailrace_executor.hub import as_load_error, hub_options
from tailrace_rpc.errors import LoadError, describe
from tailrace_rpc.gguf.location import find_files, is_gguf
from tailrace_rpc.v1.control_pb2 import WorkerConfig

TRANSFORMERS_VERSION: str = transformers.__version__


class Checkpoint:
    """What can be known of a model before its weights are read.

    `meta_model` is the model built on torch's meta device: it has every module and shape, and takes no memory.
    """

    def __init__(self, config: WorkerConfig, report: Callable[[str], None] = lambda stage: None) -> None:
        """A GGUF file has its configuration inside, so it is downloaded here, and `report` is told the progress."""
        self._config = config
        self.name = config.model
        self.format: Format
        with as_load_error("model", config.model):
            if is_gguf(config.model):
                self.format = file = Gguf(find_files(config.model, config.revision or None, progress_bar(report)))
                model_config, self._end_token_ids = file.config, file.end_token_ids
            else:
                model_config, self._end_token_ids = _read_config(config)
                self.format = take_format(model_config)
        self.quantization = self.format.name if self.format.is_quantized else ""  # Such as "gptq".
        self._weight_file: str | None = getattr(model_config, "transformers_weights", None)
        self.model_type: str = model_config.model_type
        self.takes_images = self.model_type in FAMILIES
        self._auto_class = AutoModelForImageTextToText if self.takes_images else AutoModelForCausalLM
        try:
            with torch.device("meta"):
                self.meta_model = self._auto_class.from_config(model_config, trust_remote_code=config.trust_remote_code)
        except ValueError as error:
            cause = describe(error).splitlines()[0]
            raise self.unsupported(f"transformers cannot build it as a causal language model ({cause})") from error
        self.parameters = sum(parameter.numel() for parameter in self.meta_model.parameters())
        language_model = self.meta_model.get_decoder() if self.takes_images else self.meta_model
        self.recurrent_layers = len(Mixers(language_model).shapes)  # Only those that Tailrace can run.
        # transformers does not call a hybrid compatible, though the attention layers of these are.
        self.has_attention_hook = bool(language_model.is_backend_compatible() or self.recurrent_layers)

        text_config = model_config.get_text_config()
        self.dtype: torch.dtype = getattr(model_config, "dtype", None) or torch.float32
        self.num_layers: int = getattr(text_config, "num_hidden_layers", 0)
        self.heads: int = getattr(text_config, "num_attention_heads", 1)
        self.kv_heads: int = getattr(text_config, "num_key_value_heads", None) or self.heads
        self.tp_plan: dict[str, str] = model_config.base_model_tp_plan or {}
        self.max_position_embeddings: int | None = getattr(text_config, "max_position_embeddings", None)
        self.sliding_window: int | None = getattr(text_config, "sliding_window", None)
        default_type = "sliding_attention" if self.sliding_window else "full_attention"
        self.layer_types: list[str] = getattr(text_config, "layer_types", None) or [default_type] * self.num_layers
        # Most models have one set of RoPE parameters. Some, such as Gemma 3, have one for each layer type.
        rope = getattr(text_config, "rope_parameters", None) or {}
        by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
        self.rope: list[dict[str, Any]] = by_layer_type or [rope]
        # A model with learned positions ignores RoPE settings, and has no embedding for a later position.
        has_rope = any(name.endswith("inv_freq") for name, _ in self.meta_model.named_buffers())
        self.context_length = self.max_position_embeddings
        if self.context_length and has_rope:
            self.context_length = _scaled_context(self.context_length, self.rope)

    def linear_weight_counts(self) -> tuple[int, int]:
        """The number of weights in all linear layers but the output head, and the number in the head."""
        total = sum(each.weight.numel() for each in set(text_modules(self.meta_model).values()) if is_linear(each))
        head = self.meta_model.get_output_embeddings().weight.numel()
        return total - head, head

    def adaptable_linears(self) -> dict[str, tuple[int, int]]:
        """The (outputs, inputs) of each linear layer that a LoRA adapter may change, by module name.

        An adapter applies to a range of a step's rows. The output head and MoE experts see only some of those
        rows, and a vision tower none, so they are left out.
        """
        head, shapes = self.meta_model.get_output_embeddings(), {}
        for name, module in text_modules(self.meta_model).items():
            if is_linear(module) and module is not head and ".experts." not in name:
                outputs, inputs = weights_of(module).weight.shape
                shapes[name] = (outputs, inputs)
        return shapes

    def unsupported(self, reason: str) -> LoadError:
        """The error with which to refuse this model."""
        return LoadError(f"{self.name!r} has the unsupported architecture {self.model_type!r}: {reason}")

    def list_tensors(self, report: Callable[[str], None]) -> list[StoredTensor]:
        """Downloads the weights if need be. A quantized weight and its scales are listed as one tensor."""
        if isinstance(self.format, Gguf):
            stored = self.format.stored_tensors()
        else:
            if not os.path.isdir(self.name):
                download_weights(self._config, report)
            self._check_adapter()
            stored = list_tensors(self._config, self._weight_file)
        report("loading weights")
        if not stored and self.format.transformers_options() is None:
            raise ValueError("it has no model.safetensors, and no other file of weights that transformers names")
        return self.format.model_tensors(stored, self.meta_model)

    def _check_adapter(self) -> None:
        if not find_file(self._config, ADAPTER_CONFIG_NAME):
            return
        if self.format.transformers_options() is None:
            raise ValueError(
                f"it comes with an adapter ({ADAPTER_CONFIG_NAME}), which cannot be merged into {self.format.name} "
                "weights; move the adapter to a folder of its own, and pass that as a LoRA adapter"
            )
        if not is_peft_available():
            raise ValueError(
                f"it comes with an adapter ({ADAPTER_CONFIG_NAME}), which is applied only if peft is installed; "
                "install peft, or remove that file if the adapter is already merged into the weights"
            )

    def reads_tensors(self, tensors: list[StoredTensor]) -> bool:
        """Whether these tensors can be read one by one, and are the whole model. If not, transformers must load it."""
        if self.format.transformers_options() is None:
            return True
        is_readable = bool(tensors) and all(tensor.is_readable for tensor in tensors)
        return is_readable and not find_file(self._config, ADAPTER_CONFIG_NAME)

    def build(self, dtype: torch.dtype, state: dict[str, Tensor] | None) -> tuple[Any, dict[str, Any]]:
        """The model with the given tensors, or else with those that transformers reads, and its report on them."""
        options = {
            "dtype": dtype,
            "attn_implementation": "eager",
            "output_loading_info": True,
            "ignore_mismatched_sizes": True,  # `WeightCheck` refuses them, by name.
        }
        if state is None:
            options |= (self.format.transformers_options() or {}) | hub_options(self._config)
            module, loading = self._auto_class.from_pretrained(self.name, **options)
        else:
            model_class, settings = type(self.meta_model), self.meta_model.config
            module, loading = model_class.from_pretrained(None, config=settings, state_dict=state, **options)
        return module, loading

    def end_token_ids(self) -> list[int]:
        """Those of generation_config.json, then those of config.json. A GGUF file has its own."""
        if isinstance(self.format, Gguf):
            return self._end_token_ids
        try:
            settings = vars(GenerationConfig.from_pretrained(self.name, revision=self._config.revision or None))
        except OSError:
            settings = {}
        return _end_tokens(settings) + self._end_token_ids


def _read_config(config: WorkerConfig) -> tuple[Any, list[int]]:
    """config.json as transformers reads it, and the end tokens that it names."""
    folder = config.model
    if os.path.isdir(folder) and not os.path.exists(os.path.join(folder, "config.json")):
        files = sorted(glob.glob("*.gguf", root_dir=folder))
        advice = f"; for a GGUF model name its file, such as {os.path.join(folder, files[0])}" if files else ""
        raise FileNotFoundError(f"the folder has no config.json{advice}")
    model_config = AutoConfig.from_pretrained(config.model, **hub_options(config))
    # The file itself, since `model_config` fills in its class's default where the file names no end token.
    settings, _ = PreTrainedConfig.get_config_dict(config.model, revision=config.revision or None)
    return model_config, _end_tokens(settings) + _end_tokens(settings.get("text_config") or {})


def _end_tokens(settings: dict[str, Any]) -> list[int]:
    tokens = settings.get("eos_token_id")
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


def _scaled_context(stated: int, ropes: list[dict[str, Any]]) -> int:
    """The context that RoPE scaling gives, as vLLM reads it, but never less than the stated one.

    With llama3 and longrope, the stated context is already the scaled one. A dynamic RoPE cannot run past it.
    """
    context = stated
    for rope in ropes:
        kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings")
        # Gemma 3 scales only some layer types linearly, and states the scaled context.
        if kind == "yarn" or (kind == "linear" and (original or len(ropes) == 1)):
            context = max(context, int((original or stated) * (rope.get("factor") or 1)))
    return context
