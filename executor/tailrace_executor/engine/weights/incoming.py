"""Checks the tensors of a weight update, and gives them the names of the model's slots. Nothing is changed here."""

import difflib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from tailrace_executor.engine.api import WeightTensor
from tailrace_executor.engine.model.experts import STACKS, plain_experts
from tailrace_executor.engine.model.files.stored_experts import find_stacks
from tailrace_executor.engine.model.files.stored_tensors import StoredTensor
from tailrace_executor.engine.model.files.weight_check import WeightCheck
from tailrace_executor.engine.model.precision import dtype_name
from tailrace_executor.engine.weights.slots import WeightSlots
from tailrace_executor.memory import available_memory, format_bytes
from tailrace_rpc.errors import RequestError

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PIECE_BYTES = 2 << 20  # It stays in the cache while it is read three times. Smaller ones fight over the GIL.
_JOB_BYTES = 16 << 20  # Small tensors share a job, since every job that a thread starts or ends takes the GIL.
# What DDP, torch.compile, FSDP and activation checkpointing put into the names of a model that they wrap.
_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+|\b_(?:orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")
_PEFT = re.compile(r"^base_model\.model\.|\.lora_[AB]\.")


class NewWeight(NamedTuple):
    values: Tensor
    digest: bytes


def as_tensors(given: Sequence[WeightTensor]) -> list[tuple[str, Tensor]]:
    """Views of the same memory."""
    named = []
    for name, dtype, shape, data in given:
        kind = getattr(torch, dtype, None)
        if not isinstance(kind, torch.dtype) or not data or len(data) != kind.itemsize * math.prod(shape):
            raise RequestError(f"{name} has {len(data)} bytes, which do not make a tensor of {list(shape)} in {dtype}")
        named.append((name, torch.frombuffer(data, dtype=kind).view(tuple(shape))))
    return named


class UpdateCheck:
    def __init__(self, meta_model: Any, slots: WeightSlots, unused: Collection[str]) -> None:
        """`unused` names the checkpoint's tensors that the model has no place for. An update may have them too."""
        self._model = meta_model
        self._slots = slots
        self._unused = unused

    def check(self, named: list[tuple[str, Tensor]], progress: Callable[[], None]) -> dict[str, NewWeight]:
        """By the name of a slot. Raises a RequestError that names the first tensor with a fault."""
        pairs = list(self._by_slot([(_WRAPPERS.sub("", name), _as_floats(name, each)) for name, each in named]))
        if not pairs:
            raise RequestError("the update has no weights")
        distinct = {_identity(tensor): tensor for _, tensor in pairs}  # A state dict lists a tied weight twice.
        summaries = dict(zip(distinct, _summarize(list(distinct.values()), progress), strict=True))
        weights: dict[str, NewWeight] = {}
        for own_name, tensor in pairs:
            name = self._slots.ties.get(own_name, own_name)
            digest, largest = summaries[_identity(tensor)]
            if not math.isfinite(largest):
                raise RequestError(f"{own_name} has a value that is not finite")
            if largest > self._slots.largest_value(name):
                raise RequestError(f"{own_name} has a value of {largest:g}, too large for this worker's precision")
            if weights.setdefault(name, NewWeight(tensor, digest)).digest != digest:
                raise RequestError(f"the update has two different values for {name}, or for a weight tied to it")
        if (growth := sum(self._slots.growth(name, new.values) for name, new in weights.items())) > available_memory():
            raise RequestError(f"in float32 these weights need {format_bytes(growth)} more than the worker has free")
        return weights

    @cached_property
    def _names(self) -> WeightCheck:
        return WeightCheck(self._model)

    @cached_property
    def _shapes(self) -> dict[str, torch.Size]:
        return {name: each.shape for name, each in self._model.state_dict().items() if torch.is_tensor(each)}

    @cached_property
    def _expert_stacks(self) -> set[str]:
        return {f"{name}.{stack}" for name in plain_experts(self._model) for stack in STACKS}

    def _by_slot(self, named: list[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Names may be the model's or its checkpoint's. A checkpoint often has a tensor for each expert."""
        experts = self._expert_stacks
        stored = [StoredTensor(name, each.dtype, tuple(each.shape), each.detach) for name, each in named]
        stacks = find_stacks(self._model, self._names, stored) if experts else {}
        for name, stack in stacks.items():
            for number, read in enumerate(stack.open()):
                weight = read()
                assert isinstance(weight, Tensor)
                yield f"{name}.{number}.weight", weight
        for given, tensor in named:
            name, is_one_of_many = (given, False) if given in self._shapes else self._names.name_in_model(given)
            if name in stacks or name in self._unused:
                continue
            self._check_shape(given, name, tensor, is_one_of_many)
            if name in experts:
                raise RequestError(f"the update has two values for {name}")
            if (stack_name := name.removesuffix("_bias")) in experts:
                yield from ((f"{stack_name}.{number}.bias", row) for number, row in enumerate(tensor))
            else:
                yield name, tensor

    def _check_shape(self, given: str, name: str, tensor: Tensor, is_one_of_many: bool) -> None:
        if name not in self._shapes:
            similar = difflib.get_close_matches(given[:200], self._shapes, 1)
            advice = f"; did you mean {similar[0]!r}?" if similar else ""
            if _PEFT.search(given):
                advice = "; that is a name of peft's, so merge the adapter first, or serve it with a LoRARequest"
            raise RequestError(f"the model has no parameter {given[:200]!r}{advice}")
        if is_one_of_many:
            raise RequestError(f"{given} is a part of {name}; give all of its parts in their own shapes, or it whole")
        if tensor.shape != self._shapes[name]:
            raise RequestError(f"{given} has the shape {list(tensor.shape)}, and must have {list(self._shapes[name])}")


def _as_floats(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype not in (*DTYPES, torch.float64):
        raise RequestError(f"{name} is {dtype_name(tensor.dtype)}; a weight must be float32, bfloat16 or float16")
    return tensor if tensor.dtype in DTYPES else tensor.float()


def _identity(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _summarize(tensors: list[Tensor], progress: Callable[[], None]) -> Iterator[tuple[bytes, float]]:
    """Each tensor's digest, and its largest magnitude. xxhash and numpy release the GIL, so threads share the work."""
    bits = [each.contiguous().view(getattr(torch, f"int{8 * each.itemsize}")).numpy().ravel() for each in tensors]
    jobs = defaultdict(list)
    for each, end in zip(bits, accumulate(each.nbytes for each in bits), strict=True):
        jobs[end // _JOB_BYTES].append(each)
    summaries = []
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for done in pool.map(lambda job: list(map(_read_bits, job)), jobs.values()):
            summaries += done  # Any other work here would keep the GIL from the threads.
            progress()
    for tensor, (digest, largest) in zip(tensors, summaries, strict=True):
        yield digest, torch.frombuffer(largest, dtype=tensor.dtype).item()


def _read_bits(signed: np.ndarray[Any, Any]) -> tuple[bytes, np.ndarray[Any, Any]]:
    """Floats of one sign compare as their bits do, with infinity and NaN above all others."""
    digest, largest, magnitude = xxhash.xxh3_128(), 0, np.iinfo(signed.dtype).max
    step = _PIECE_BYTES // signed.itemsize
    for start in range(0, len(signed), step):
        piece = signed[start : start + step]
        largest = max(largest, int(piece.max()), int(piece.view(f"u{piece.itemsize}").max()) & magnitude)
        digest.update(piece.data)
    return digest.digest(), np.array([largest], signed.dtype)
