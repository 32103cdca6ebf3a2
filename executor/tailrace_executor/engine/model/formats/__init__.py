"""Checkpoints that are already quantized. Each format turns the tensors in its files into the model's own."""

from typing import Any

from tailrace_executor.engine.model.formats.awq import Awq
from tailrace_executor.engine.model.formats.compressed_tensors import CompressedTensors
from tailrace_executor.engine.model.formats.format import Format
from tailrace_executor.engine.model.formats.fp8 import Fp8
from tailrace_executor.engine.model.formats.gptq import Gptq
from tailrace_executor.engine.model.formats.mxfp4 import Mxfp4

_FORMATS = {each.name: each for each in (Awq, CompressedTensors, Fp8, Gptq, Mxfp4)}


def take_format(model_config: Any) -> Format:
    """The format that config.json names. Raises ValueError for one that is not supported.

    Removes the settings from `model_config`, so that transformers builds an ordinary model from it.
    """
    found = [vars(each).pop("quantization_config", None) for each in (model_config, model_config.get_text_config())]
    if not (settings := next(filter(None, found), None)):
        return Format()
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")  # Its older files name no method.
    method = str(settings.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "a method with no name"))
    if method not in _FORMATS:
        raise ValueError(
            f"its quantization_config says that it is quantized with {method}, which is not supported; "
            f"the supported methods are {', '.join(_FORMATS)}"
        )
    try:
        return _FORMATS[method](settings)
    except (TypeError, AttributeError) as error:
        raise ValueError(f"its quantization_config is not what {method} writes ({error})") from error
