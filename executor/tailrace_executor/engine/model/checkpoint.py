"""Finds a Hugging Face checkpoint, reads its configuration, and loads its weights."""

import os
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from tailrace_executor.engine.model.download import download_weights
from tailrace_executor.engine.model.stock_model import StockModel, is_linear, weights_of
from tailrace_executor.hub import as_load_error, hub_options
from tailrace_rpc.errors import LoadError, describe
from tailrace_rpc.v1.control_pb2 import WorkerConfig

TRANSFORMERS_VERSION: str = transformers.__version__


class Checkpoint:
    """What can be known of a model before its weights are read.

    `meta_model` is the model built on torch's meta device: it has every module and shape, and takes no memory.
    """

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self.name = config.model
        with as_load_error("model", config.model):
            if os.path.isdir(config.model) and not os.path.exists(os.path.join(config.model, "config.json")):
                raise FileNotFoundError("the folder has no config.json")
            model_config = AutoConfig.from_pretrained(config.model, **hub_options(config))
        self.model_type: str = model_config.model_type
        try:
            with torch.device("meta"):
                self.meta_model = AutoModelForCausalLM.from_config(
                    model_config, trust_remote_code=config.trust_remote_code
                )
        except ValueError as error:
            cause = describe(error).splitlines()[0]
            raise self.unsupported(f"transformers cannot build it as a causal language model ({cause})") from error
        self.parameters = sum(parameter.numel() for parameter in self.meta_model.parameters())
        self.has_attention_hook = bool(self.meta_model.is_backend_compatible())

        text_config = model_config.get_text_config()
        self.dtype: torch.dtype = getattr(model_config, "dtype", None) or torch.float32
        self.num_layers: int = getattr(text_config, "num_hidden_layers", 0)
        self.heads: int = getattr(text_config, "num_attention_heads", 1)
        self.kv_heads: int = getattr(text_config, "num_key_value_heads", None) or self.heads
        self.tp_plan: dict[str, str] = model_config.base_model_tp_plan or {}
        self.context_length: int | None = getattr(text_config, "max_position_embeddings", None)
        self.sliding_window: int | None = getattr(text_config, "sliding_window", None)
        default_type = "sliding_attention" if self.sliding_window else "full_attention"
        self.layer_types: list[str] = getattr(text_config, "layer_types", None) or [default_type] * self.num_layers
        # Most models have one set of RoPE parameters. Some, such as Gemma 3, have one for each layer type.
        rope = getattr(text_config, "rope_parameters", None) or {}
        by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
        self.rope: list[dict[str, Any]] = by_layer_type or [rope]

    def linear_weight_counts(self) -> tuple[int, int]:
        """The number of weights in all linear layers but the output head, and the number in the head."""
        total = sum(module.weight.numel() for module in self.meta_model.modules() if is_linear(module))
        head = self.meta_model.get_output_embeddings().weight.numel()
        return total - head, head

    def adaptable_linears(self) -> dict[str, tuple[int, int]]:
        """The (outputs, inputs) of each linear layer that a LoRA adapter may change, by module name.

        An adapter applies to a range of a step's rows. The output head and MoE experts see only some of those
        rows, so they are left out.
        """
        head, shapes = self.meta_model.get_output_embeddings(), {}
        for name, module in self.meta_model.named_modules():
            if is_linear(module) and module is not head and ".experts." not in name:
                outputs, inputs = weights_of(module).weight.shape
                shapes[name] = (outputs, inputs)
        return shapes

    def unsupported(self, reason: str) -> LoadError:
        """The error with which to refuse this model."""
        return LoadError(f"{self.name!r} has the unsupported architecture {self.model_type!r}: {reason}")

    def load(self, dtype: torch.dtype, device: torch.device, report: Callable[[str], None]) -> StockModel:
        config = self._config
        with as_load_error("model", config.model):
            if not os.path.isdir(config.model):
                download_weights(config, report)
            report("loading weights")
            module, loading = AutoModelForCausalLM.from_pretrained(
                config.model,
                dtype=dtype,
                attn_implementation="eager",
                output_loading_info=True,
                **hub_options(config),
            )
        if missing := sorted(loading["missing_keys"]):  # transformers would leave them random.
            raise LoadError(f"the checkpoint of {config.model!r} lacks {len(missing)} weights, such as {missing[0]}")
        return StockModel(module.to(device).eval().requires_grad_(False))
