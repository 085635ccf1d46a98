"""What an operator's schema says about its tensors, and how to call it on each device."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import limits

_C: Any = torch._C
CPU = _C.DispatchKeySet(_C.DispatchKey.CPU)
_CUDA = _C.DispatchKeySet(_C.DispatchKey.CUDA)
_PROBE = _C.DispatchKeySet(_C.DispatchKey.BackendSelect)
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

# Work that grows faster than the tensors do, is slow on a CPU, or covers a whole model.
_COSTLY = re.compile(
    r"foreach|fused|mm|mv|conv(?!ert)|attention|rnn|lstm|gru|linalg_(?!vector_norm|cross)|fft|dist|solve|cholesky|roi_|ctc|pool"
)
# These read values, and give a number or a result whose size depends on them.
_READS = re.compile(
    r"_local_scalar_dense|equal|nonzero|_?unique.*|bincount|repeat_interleave|masked_select|nms"
)
# In-place operators that do not read their target.
_OVERWRITING = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}
# These put their number on the device, as a special tensor that PyTorch cannot hand to Python.
_DEVICE_NUMBERS = re.compile(r"aten::(pow|searchsorted|bucketize)\.Scalar")

_READ, _UPDATE, _OVERWRITE = range(3)


class Operator:
    """One overload, such as `aten::add.Tensor`."""

    def __init__(self, full_name: str) -> None:
        qualified, _, overload = full_name.partition(".")
        self.full_name = full_name
        self.name = qualified.partition("::")[2]
        self._handle = _C._dispatch_find_schema_or_throw(qualified, overload)
        _, self._call_kernel, tags = _C._get_operation_overload(qualified, overload)
        self._takes_numbers = _C._should_allow_numbers_as_tensors(self.name)
        schema = self._handle.schema()
        self.parameters = {p.name: (place, p.default_value) for place, p in enumerate(schema.arguments)}
        self.is_costly = bool(_COSTLY.search(self.name))
        self.has_device_number = bool(_DEVICE_NUMBERS.match(full_name))
        self.is_read = bool(_READS.fullmatch(self.name))
        self.is_pointwise = torch.Tag.pointwise in tags
        self.is_random = "generator" in self.parameters
        # Dropout's CPU kernel would draw from the job's own generator.
        self.needs_global_generator = torch.Tag.nondeterministic_seeded in tags and not self.is_random
        self.fresh_results = [place for place, r in enumerate(schema.returns) if r.alias_info is None]
        self.returns_tuple = len(schema.returns) > 1
        self.tensor_parameters = [
            (place, p.name, self._role(p))
            for place, p in enumerate(schema.arguments)
            if "Tensor" in str(p.type)
        ]
        self._tensor_places = [place for place, p in enumerate(schema.arguments) if str(p.type) == "Tensor"]
        self.only_reads = all(role == _READ for _, _, role in self.tensor_parameters)
        #: `_tensor_places`, if it only returns new tensors or only updates its first, and otherwise none.
        self.simple_places = self._tensor_places if self._is_simple(schema) else []
        is_exact = not (self.is_costly or self.is_random or self.needs_global_generator)
        has_lists = any("List" in str(p.type) for p in schema.arguments)
        self.is_arithmetic = self.is_pointwise and is_exact and not (self.returns_tuple or has_lists)
        # For each set of keys, the one whose kernel can be given numbers for tensors, or None.
        self._number_keys: dict[int, Any] = {}

    def _number_key(self, keys: Any) -> Any:
        if (known := keys.raw_repr()) not in self._number_keys:
            key = keys.highestPriorityTypeId()
            works = self._takes_numbers and _C._dispatch_has_kernel_for_dispatch_key(self.full_name, key)
            self._number_keys[known] = key if works else None
        return self._number_keys[known]

    def _is_simple(self, schema: Any) -> bool:
        written = [(place, role) for place, _, role in self.tensor_parameters if role != _READ]
        results = [(str(result.type), result.alias_info is None) for result in schema.returns]
        if self.has_device_number or any(schema.arguments[place].kwarg_only for place in self._tensor_places):
            return False
        if written:
            return written == [(0, _UPDATE)] and results == [("Tensor", False)]
        return set(results) == {("Tensor", True)}

    def _role(self, parameter: Any) -> int:
        if parameter.alias_info is None or not parameter.alias_info.is_write:
            return _READ
        overwrites = parameter.kwarg_only or self.is_random or self.name in _OVERWRITING
        return _OVERWRITE if overwrites or self.name.endswith("_helper") else _UPDATE

    def launch(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs PyTorch's own kernel for `keys`."""
        for place in self._tensor_places:
            # The 2 of `x + 2` is a special tensor, which reaches Python as a number.
            if place < len(args) and type(args[place]) in _WIDEST:
                if (key := self._number_key(keys)) is not None:
                    return self._call_kernel(key, *args, **kwargs)
                args = (*args[:place], _as_tensor(args[place], args), *args[place + 1 :])
        return self._handle.redispatch_boxed(keys, *args, **kwargs)


def past_the_probe(keys: Any) -> Any:
    """A context in which the operators that a kernel calls skip the probe, and so are told their backend."""
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    backend = _CUDA if keys.has(_C.DispatchKey.CUDA) else CPU
    return _C._ForceDispatchKeyGuard(included | backend, excluded | _PROBE)


def _as_tensor(number: Any, args: tuple[Any, ...]) -> Tensor:
    """A CPU scalar that promotes as `number` does."""
    other = next((arg for arg in args if isinstance(arg, Tensor)), number)
    widest = next(dtype for kind, dtype in _WIDEST.items() if isinstance(number, kind))
    return torch.scalar_tensor(number, dtype=widest, device="cpu").to(torch.result_type(other, number))


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [item for item in value if isinstance(item, Tensor)]
    return []


class Call:
    """One call of an operator on CUDA tensors."""

    __slots__ = ("args", "keys", "kwargs", "operator", "overwrites", "reads", "updates")

    def __init__(self, operator: Operator, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator, self.keys, self.args, self.kwargs = operator, keys, args, kwargs
        roles: tuple[list[Tensor], ...] = ([], [], [])
        for place, name, role in operator.tensor_parameters:
            value = args[place] if place < len(args) else kwargs.get(name)
            if type(value) is list:
                roles[role].extend(tensors_in(value))
            elif isinstance(value, Tensor):
                roles[role].append(value)
        self.updates, self.overwrites = roles[_UPDATE], roles[_OVERWRITE]
        self.reads = self.updates + roles[_READ]

    def argument(self, name: str) -> Any:
        """The value of a parameter, or None if this overload has no such parameter."""
        if name not in self.operator.parameters:
            return None
        place, default = self.operator.parameters[name]
        return self.args[place] if place < len(self.args) else self.kwargs.get(name, default)

    def launch(self) -> Any:
        """Runs PyTorch's own code. On the null GPU it allocates what it would on a real card."""
        if not (self.operator.has_device_number or self._is_large_sort()):
            return self.operator.launch(self.keys, self.args, self.kwargs)
        with past_the_probe(self.keys):
            return self.operator.launch(self.keys, self.args, self.kwargs)

    def _is_large_sort(self) -> bool:
        """Its host code numbers and copies the elements, and reads none of that back."""
        is_large = self.operator.name == "sort" and self.reads[0].numel() > limits.UPLOAD
        # In deterministic mode the probe makes some of the host code's allocations.
        return is_large and not torch.are_deterministic_algorithms_enabled()

    def fresh(self, result: Any) -> list[Any]:
        """The results that are not arguments, with a list's items spread out."""
        results = result if self.operator.returns_tuple else (result,)
        found: list[Any] = []
        for place in self.operator.fresh_results:
            found += results[place] if isinstance(results[place], list) else [results[place]]
        return found

    def written(self, result: Any) -> list[Tensor]:
        return self.updates + self.overwrites + tensors_in(self.fresh(result))

    def on_cpu(self, stand_in: Callable[[Tensor], Tensor], generator: Any = None) -> Any:
        """Runs the CPU kernel, with `stand_in(tensor)` in the place of each tensor."""
        args, kwargs = list(self.args), dict(self.kwargs)
        for place, name, _ in self.operator.tensor_parameters:
            holder: Any = args if place < len(args) else kwargs
            key = place if place < len(args) else name
            value = args[place] if place < len(args) else kwargs.get(name)
            if isinstance(value, Tensor):
                holder[key] = stand_in(value)
            elif isinstance(value, list):
                holder[key] = [stand_in(item) if isinstance(item, Tensor) else item for item in value]
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        if self.operator.is_random:
            place = self.operator.parameters["generator"][0]
            if place < len(args):
                args[place] = generator
            else:
                kwargs["generator"] = generator
        return self.operator.launch(CPU, tuple(args), kwargs)
