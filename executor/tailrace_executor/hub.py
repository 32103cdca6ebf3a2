"""What loading a model and loading a tokenizer from the Hugging Face Hub have in common.

Importing this turns down transformers' logging and progress bars, which would land on the caller's terminal.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import transformers
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError

from tailrace_rpc.errors import LoadError, TailraceError, describe
from tailrace_rpc.v1.control_pb2 import WorkerConfig

if "TRANSFORMERS_VERBOSITY" not in os.environ:
    transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def hub_options(config: WorkerConfig) -> dict[str, Any]:
    """Keyword arguments for `from_pretrained`."""
    return {"revision": config.revision or None, "trust_remote_code": config.trust_remote_code}


@contextlib.contextmanager
def as_load_error(what: str, source: str) -> Iterator[None]:
    """Turns the libraries' long errors into one `LoadError` that says what could not be loaded."""
    try:
        yield
    except TailraceError:
        raise
    except (OSError, ValueError, KeyError, ImportError, RuntimeError, SafetensorError) as error:
        cause = describe(error).splitlines()[0]
        if isinstance(error, OSError | HFValidationError) and not os.path.exists(source):
            cause = f"it is no folder, and the Hugging Face Hub did not supply it ({cause})"
        raise LoadError(f"cannot load {what} {source!r}: {cause}") from error
