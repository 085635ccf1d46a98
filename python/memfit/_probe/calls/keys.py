"""The key of a model's call, which is all that it could read, or the reason why it can have none."""

from __future__ import annotations

import ctypes
import random
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.batchnorm import _NormBase

from ..learning import clock
from ..values import reads
from .gradients import Gradients
from .reach import Reach
from .skipped import autocast_state

_C: Any = torch._C
# A vocabulary's table is longer, and a list of layers is not.
_MOST_ITEMS = 4096
# Each is worked out before every call with those inputs.
_MOST_PROGRAMS = 4
_SWITCHES = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    autocast_state,
    _C._get_cudnn_enabled,
    _C._get_cudnn_benchmark,
    _C._get_deterministic_algorithms,
    _C._get_flash_sdp_enabled,
    _C._get_mem_efficient_sdp_enabled,
    _C._get_cudnn_sdp_enabled,
)


class Model:
    """What is known of one outermost module. Nothing here keeps it alive."""

    def __init__(self, number: int, step: int) -> None:
        self.number, self.first_step = number, step
        self.reach, self.gradients = Reach(_MOST_ITEMS), Gradients()
        # Some call of it has read the values of real tensors, and how each kind of call comes by those.
        self.reads_values = False
        self.programs: dict[int, list[reads.Program]] = {}


class Key:
    def __init__(self, root: Module, model: Model, arguments: Any, context: Any) -> None:
        """`context` is its place in the code, and the calls whose graphs are waiting."""
        self._model = model
        with _C.DisableTorchFunction():
            self._state, self.tensors, self.argument_count = model.reach.digest(arguments, root)
        switches = [switch() for switch in _SWITCHES]
        self._forms = hash((model.number, self._state, context, model.gradients.are_set(), *switches))
        self.obstacle = "TooMuchState" if self._state is None else None
        self._programs = model.programs.get(self._forms, [])
        self._draws = torch.get_rng_state() if model.reads_values else None
        self._answers = [program.answers(self.tensors, self._draws) for program in self._programs]
        self.number = hash((self._forms, *self._answers))

    def before_run(self, root: Module) -> None:
        """The call may replace its model's tensors, which must then be free to go."""
        if self._draws is not None:
            torch.set_rng_state(self._draws)
        self._trace = reads.begin(self.tensors if self._model.reads_values else None)
        self._counts, self.tensors = _counts(root, self.tensors[self.argument_count :]), []
        self._sources = _sources()

    def after_run(self, root: Module, arguments: Any) -> str | None:
        """What keeps such a call from being skipped. `number` now includes the values that it read."""
        reads.end()
        model, (clock_reads, draws) = self._model, _sources()
        with _C.DisableTorchFunction():
            state, tensors, argument_count = model.reach.digest(arguments, root)
        if (clock_reads, draws) != self._sources:
            return "Draws" if clock_reads == self._sources[0] else "ReadsClock"
        if state is None or self._state is None or state[0] != self._state[0]:
            return "ChangesState"
        if self._counts and self._counts != _counts(root, tensors[argument_count:]):
            return "ChangesState"
        if not self._trace.has_read:
            return None
        if self._draws is None:
            # The next call is traced, and has another key.
            model.reads_values, self.number = True, 0
            return None
        if self._trace.answers not in self._answers:
            program = self._trace.program(tensors, self._draws)
            if program is None or len(self._programs) == _MOST_PROGRAMS:
                return "ReadsValues"
            model.programs[self._forms] = [*self._programs, program]
            self.number = hash((self._forms, *self._answers, self._trace.answers))
        return None


def _counts(root: Module, tensors: list[Tensor]) -> list[bytes]:
    """The real single numbers that the model keeps, which the job may read, but for a batch norm's."""
    singles = [it for it in tensors if type(it) is Tensor and it.numel() == 1 and reads.is_real(it)]
    modules = root.modules() if singles else ()
    of_norms = {id(it.num_batches_tracked) for it in modules if isinstance(it, _NormBase)}
    return [ctypes.string_at(it.data_ptr(), it.nbytes) for it in singles if id(it) not in of_norms]


def _sources() -> tuple[int, int]:
    """The job's reads of the clock, and where Python's and NumPy's random numbers stand."""
    numpy = sys.modules.get("numpy.random")
    state = numpy.get_state() if numpy else (None, memoryview(b""))
    return clock.reads, hash((random.getstate(), state[1].tobytes(), *state[2:]))
