"""ctypes mirrors of the structs in the top-level `kernels` folder, where each field is explained.

A mirror has the name of its C struct, and its fields in the same order. `Library` checks the sizes at load.
"""

from array import array
from ctypes import Structure, c_double, c_int64, c_void_p, sizeof


class Linear(Structure):
    _fields_ = (
        ("weights", c_void_p),
        ("bias", c_void_p),
        ("order", c_void_p),
        ("inputs", c_int64),
        ("columns", c_int64),
        ("outputs", c_int64),
        ("format", c_int64),
        ("group", c_int64),
        ("has_offsets", c_int64),
        ("gated", c_int64),
        ("limit", c_double),
        ("alpha", c_double),
    )


class Workspace(Structure):
    _fields_ = (("prepared", c_void_p), ("passes", c_int64))


class Update(Structure):
    _fields_ = (("down", c_void_p), ("up", c_void_p), ("column", c_int64))


class Run(Structure):
    _fields_ = (
        ("row", c_int64),
        ("start", c_int64),
        ("stop", c_int64),
        ("table", c_int64),
        ("piece", c_int64),
        ("pieces", c_int64),
        ("sees_until", c_int64),
    )


class Batch(Structure):
    _fields_ = (
        ("runs", c_void_p),
        ("blocks", c_void_p),
        ("partials", c_void_p),
        ("run_count", c_int64),
        ("tokens_per_block", c_int64),
        ("slots", c_int64),
    )


class Attention(Structure):
    _fields_ = (
        ("keys", c_void_p),
        ("values", c_void_p),
        ("sinks", c_void_p),
        ("format", c_int64),
        ("heads", c_int64),
        ("kv_heads", c_int64),
        ("key_size", c_int64),
        ("value_size", c_int64),
        ("window", c_int64),
        ("scaling", c_double),
        ("softcap", c_double),
    )


class Experts(Structure):
    _fields_ = (("gate_up", c_void_p), ("down", c_void_p), ("count", c_int64), ("prepared_bytes", c_int64))


class Choices(Structure):
    _fields_ = (("experts", c_void_p), ("weights", c_void_p), ("rows", c_int64), ("top_k", c_int64))


class Router(Structure):
    _fields_ = (("linear", c_void_p), ("favoured", c_void_p), ("top_k", c_int64), ("normalizes", c_int64))


class Layer(Structure):
    _fields_ = (
        ("attention", c_void_p),
        ("qkv", c_void_p),
        ("out", c_void_p),
        ("gate_up", c_void_p),
        ("down", c_void_p),
        ("router", c_void_p),
        ("experts", c_void_p),
        ("attention_norm", c_void_p),
        ("mlp_norm", c_void_p),
        ("query_norm", c_void_p),
        ("key_norm", c_void_p),
        ("epsilon", c_double),
    )


class Adapted(Structure):
    _fields_ = (("updates", c_void_p), ("row", c_int64), ("rows", c_int64))


class Step(Structure):
    _fields_ = (
        ("batch", c_void_p),
        ("workspace", c_void_p),
        ("rotations", c_void_p),
        ("hidden", c_void_p),
        ("normed", c_void_p),
        ("wide", c_void_p),
        ("attended", c_void_p),
        ("gains", c_void_p),
        ("chosen", c_void_p),
        ("chosen_weights", c_void_p),
        ("adapted", c_void_p),
        ("rows", c_int64),
        ("residual", c_int64),
        ("adapted_count", c_int64),
        ("rotates_by_row", c_int64),
    )


class Scan(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("query", "key", "value", "log_decay", "gain", "output", "states")),
        *((name, c_int64) for name in ("heads", "key_heads", "key_size", "value_size", "subtracts")),
    )


class NewRows(Structure):
    _fields_ = (("values", c_void_p), ("sources", c_void_p), ("panels", c_int64), ("format", c_int64))


MIRRORS = (
    Linear,
    Workspace,
    Update,
    Run,
    Batch,
    Attention,
    Experts,
    Choices,
    Router,
    Layer,
    Adapted,
    Step,
    Scan,
    NewRows,
)


def as_c_array(fields: "array[int]", struct: type[Structure]) -> tuple[int, int]:
    """The address and length of an array of structs, given as all their fields in a row.

    Filling a flat array is much quicker than making a ctypes object for each struct.
    """
    address, count = fields.buffer_info()
    return address, count * fields.itemsize // sizeof(struct)
