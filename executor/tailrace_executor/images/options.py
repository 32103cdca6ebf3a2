"""The `mm_processor_kwargs` that a request may set.

A request can only shrink the model's sizes. Larger ones could take any amount of memory, and more positions than the
vision tower has.
"""

from typing import Any

from tailrace_rpc.errors import RequestError

_SWITCHES = ("do_image_splitting", "do_pan_and_scan")
_SIZE_ALIASES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # Qwen's "edges" are areas.


class ProcessorOptions:
    def __init__(self, image_processor: Any) -> None:
        self._size = {name: value for name, value in dict(image_processor.size or {}).items() if value is not None}
        known = image_processor.valid_kwargs.__annotations__
        self._allowed = [name for name in (*_SWITCHES, *_SIZE_ALIASES) if name in known]
        if "longest_edge" in self._size:  # Otherwise the vision tower takes only one size.
            self._allowed.append("size")

    def read(self, given: dict[str, Any]) -> dict[str, Any]:
        """Returns the processor's arguments."""
        arguments, size = {}, dict(self._size)
        for name, value in given.items():
            if name not in self._allowed:
                allowed = ", ".join(self._allowed) or "none"
                raise RequestError(f"mm_processor_kwargs cannot have {name!r:.60}; this model allows {allowed}")
            if name in _SWITCHES:
                if not isinstance(value, bool):
                    raise _invalid(name, "true or false", value)
                arguments[name] = value
            elif name in _SIZE_ALIASES:
                size[_SIZE_ALIASES[name]] = self._bounded(name, value)
            elif isinstance(value, dict) and value.keys() <= size.keys():
                size |= {edge: self._bounded(f"size.{edge}", length) for edge, length in value.items()}
            else:
                raise _invalid(name, f"an object with {' or '.join(size)}", value)
        if size == self._size:
            return arguments
        if "max_pixels" in given and size["shortest_edge"] == self._size["shortest_edge"]:
            size["shortest_edge"] = min(size.values())  # The model's own least size gives way.
        if size.get("shortest_edge", 0) > size["longest_edge"]:
            raise RequestError(f"in mm_processor_kwargs, the least size must not exceed the greatest: {size}")
        return arguments | {"size": size}

    def _bounded(self, name: str, value: Any) -> int:
        if type(value) is not int or not 0 < value <= self._size["longest_edge"]:
            raise _invalid(name, f"a whole number from 1 to {self._size['longest_edge']}", value)
        return value


def _invalid(name: str, expected: str, value: Any) -> RequestError:
    return RequestError(f"{name} in mm_processor_kwargs must be {expected}, not {value!r:.60}")
