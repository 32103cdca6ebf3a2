"""Loads a model's processor from transformers, in a form that needs no torchvision.

Its image processor uses only Pillow and numpy. One that used torch would start a second team of OpenMP threads beside
the engine's, which slows the engine for good.
"""

import importlib
import sys
from typing import Any

from transformers import PROCESSOR_MAPPING, AutoConfig
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from tailrace_executor.hub import as_load_error

_PIXTRAL = "transformers.models.pixtral"


def load_processor(source: str, **hub_options: Any) -> Any:
    with as_load_error("the image processor of", source):
        kind = processor_class(AutoConfig.from_pretrained(source, **hub_options))
        image_processor = AutoImageProcessor.from_pretrained(source, backend="pil", **hub_options)
        return kind.from_pretrained(source, image_processor=image_processor, **hub_options)


def processor_class(config: Any) -> Any:
    """A subclass of the family's own that has no video processor, since all of those need torchvision."""
    family = PROCESSOR_MAPPING[type(config)]
    if family.__name__ == "PixtralProcessor":
        family = _import_pixtral_processor()
    parts = [name for name in family.get_attributes() if name != "video_processor"]
    return type(family.__name__, (family,), {"get_attributes": staticmethod(lambda: parts)})


def _import_pixtral_processor() -> Any:
    """It imports one function from the torchvision image processor's module. The Pillow one has that function too."""
    name, stand_in = (
        f"{_PIXTRAL}.image_processing_pixtral",
        importlib.import_module(f"{_PIXTRAL}.image_processing_pil_pixtral"),
    )
    sys.modules.setdefault(name, stand_in)
    try:
        return importlib.import_module(f"{_PIXTRAL}.processing_pixtral").PixtralProcessor
    finally:
        if sys.modules[name] is stand_in:
            del sys.modules[name]
