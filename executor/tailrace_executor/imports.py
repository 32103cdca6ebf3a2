"""Imports an object that a setting names as "module:name"."""

import importlib
from typing import Any

from tailrace_rpc.errors import LoadError, describe


def import_object(what: str, reference: str) -> Any:
    module, _, name = reference.partition(":")
    if not module or not name:
        raise LoadError(f'{what} must have the form "module:name", not {reference!r}')
    try:
        found: Any = importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError) as error:
        raise LoadError(f"cannot import {what} {reference!r}: {describe(error)}") from error
    return found
