"""`find_batch_size`: the largest batch at which a step runs, found inside the user's process."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import _core
from .._arguments import optional_number, share, size_in_bytes, usable_device, whole_number
from .._core import format_size
from .._errors import CannotSearch, DoesNotFitError
from .._messages import warn
from . import host
from .cuda import CudaRoom
from .ranks import Ranks, refuse_wrapped
from .room import MIB, Room
from .state import SavedState
from .trials import Ran, RanOut, Trials

DEFAULT_TIMEOUT = 600.0


@dataclass(frozen=True)
class BatchPlan:
    """What `find_batch_size` found. `trials` has each size that this rank tried, and whether it fitted."""

    batch_size: int
    accumulation_steps: int
    peak_bytes: int
    budget_bytes: int
    trials: tuple[tuple[int, bool], ...]

    def __index__(self) -> int:
        return self.batch_size


def find_batch_size(
    step: Callable[[int], object],
    *,
    restore: Iterable[Any],
    min_size: int = 1,
    max_size: int | None = None,
    multiple_of: int = 1,
    effective_batch_size: int | None = None,
    fraction: float = 0.9,
    memory: int | str | None = None,
    device: torch.device | str | int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> BatchPlan:
    """Finds the largest size at which `step(batch_size)` runs within `fraction` of the available memory.

    `restore` names all that the step changes, such as `[model, optimizer, scheduler, scaler]`. Those, the
    random state and the memory in use are as before when this returns. On the CPU, `memory` sets the
    limit. Under torch.distributed, call it on every rank before wrapping the model; all get one answer,
    and `effective_batch_size` counts all ranks' samples. Raises `DoesNotFitError` if no size fits.
    """
    ranks = Ranks(timeout)
    with ranks.together():
        bounds = Bounds.checked(min_size, max_size, multiple_of, effective_batch_size, ranks.count)
        if not callable(step):
            raise TypeError(f"step must be a function of the batch size, not {type(step).__name__}")
        if isinstance(restore, (torch.nn.Module, torch.Tensor, str)) or not isinstance(restore, Iterable):
            raise TypeError("restore must be a list of what the step changes, such as [model, optimizer]")
        named = list(restore.values() if isinstance(restore, dict) else restore)
        return Finder(named, fraction, memory, device, ranks).find(step, bounds)


class Bounds(NamedTuple):
    min_size: int
    max_size: int | None
    multiple_of: int
    #: One rank's share of the effective batch.
    effective: int | None

    @classmethod
    def checked(
        cls, min_size: int, max_size: int | None, multiple_of: int, effective: int | None, ranks: int
    ) -> Bounds:
        effective = optional_number("effective_batch_size", effective)
        if effective is not None and effective % ranks:
            raise ValueError(
                f"effective_batch_size={effective} cannot be shared equally between {ranks} ranks"
            )
        return cls(
            whole_number("min_size", min_size),
            optional_number("max_size", max_size),
            whole_number("multiple_of", multiple_of),
            effective and effective // ranks,
        )


class Finder:
    def __init__(
        self,
        named: list[Any],
        fraction: float,
        memory: int | str | None,
        device: torch.device | str | int | None,
        ranks: Ranks,
    ) -> None:
        refuse_wrapped(named)
        fraction, memory = share("fraction", fraction), size_in_bytes("memory", memory)
        chosen = None if device is None else usable_device(device)
        if torch.cuda.is_available() and (chosen.type == "cuda" if chosen else not named and memory is None):
            # Its generators can be saved only once it has started.
            torch.cuda.init()  # type: ignore[no-untyped-call]
        # Garbage that holds tensors would lower the answer.
        gc.collect()
        self._state, self._ranks = SavedState(named), ranks
        self.room = _room(chosen or _device_of(self._state.tensors), memory, self._state.tensors)
        self.budget_bytes = int(self.room.available_bytes * fraction)
        self._peaks: dict[int, int] = {}
        self._needed_bytes = self._smallest = 0

    def find(self, step: Callable[[int], object], bounds: Bounds) -> BatchPlan:
        room, ranks = self.room, self._ranks
        search = _core.Search(*bounds, self.budget_bytes, room.cached)
        trials = Trials(step, self._state, room, ranks.distributed, bounds.effective)
        with room.borrowed(), ranks.without_collectives():
            live_before = room.live_bytes()
            try:
                size = self._largest(search, trials)
                while len(set(sizes := ranks.exchange(size))) > 1:
                    search.settle_at_or_below(min(sizes))
                    size = self._largest(search, trials)
            except BaseException:
                room.cap(None)
                trials.put_back()
                raise
            room.release()
            kept = room.live_bytes() - live_before
        if kept > 4 * MIB:
            warn(
                f"the step left {format_size(kept)} in use, which lowered the answer; "
                "add what keeps it to restore, such as a list of losses"
            )
        accumulation = (bounds.effective or size) // size
        return BatchPlan(size, accumulation, self._peaks[size], self.budget_bytes, tuple(search.trials))

    def _largest(self, search: _core.Search, trials: Trials) -> int:
        outcome, size = search.largest(functools.partial(self._run, trials))
        if outcome == "nothing-fits":
            raise self._shortfall(trials)
        return size if outcome == "found" else self._flat_answer(outcome, size)

    def _run(self, trials: Trials, size: int) -> tuple[int | None, _core.History | None]:
        self._ranks.raise_if_one_failed()
        self.room.cap(self.budget_bytes)
        try:
            result = trials.run(size)
        except ValueError as error:
            # Batch normalisation cannot train on one sample, so the size that failed was the smallest.
            if size > 1 or not self._needed_bytes or "more than 1 value per channel" not in str(error):
                raise
            result = None
        if result is None:
            trials.put_back()
            raise self._shortfall(trials)
        self._smallest = min(size, self._smallest or size)
        # Memory that was taken before the cap was set is not held to it.
        if isinstance(result, Ran) and result.peak_bytes > self.budget_bytes:
            result = RanOut(result.peak_bytes)
        if isinstance(result, RanOut):
            self._needed_bytes = max(result.needed_bytes, 1)
            return None, result.history
        self._peaks[size] = result.peak_bytes
        return result.growing_peak_bytes, result.history

    def _flat_answer(self, outcome: str, size: int) -> int:
        if outcome == "stopped-growing":
            warn(f"memory stopped growing below a batch of {size}; if the step's data ran out, set max_size")
            return size
        raise ValueError(
            f"the step takes no more memory on {self.room.device} for a batch of {size} than for the "
            "smallest; make it use its argument, or set device or max_size"
        )

    def _shortfall(self, trials: Trials) -> DoesNotFitError:
        room, budget, size = self.room, self.budget_bytes, self._smallest
        needed, qualifier = self._needed_bytes, "at least"
        advice = "Use mixed precision, checkpointing, a smaller input or more memory"
        if budget < room.available_bytes:
            room.cap(room.available_bytes)
            result = trials.run(size)
            if isinstance(result, Ran):
                needed = result.history.needed_bytes() if result.history else result.peak_bytes
                qualifier, advice = "about", "It runs with fraction=1"
            else:
                needed = max(result.needed_bytes, room.available_bytes)
        shortfall = max(needed - budget, 1)
        return DoesNotFitError(
            f"a batch of {size} does not fit in {format_size(budget)} on {room.device}: "
            f"it is short by {qualifier} {format_size(shortfall)}. {advice}",
            shortfall,
        )


def _device_of(tensors: list[torch.Tensor]) -> torch.device:
    devices = [tensor.device for tensor in tensors]
    if not devices and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return usable_device("cuda")
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _room(device: torch.device, memory: int | None, tensors: list[torch.Tensor]) -> Room:
    if device.type == "cuda":
        return CudaRoom(device, memory)
    if device.type != "cpu":
        raise CannotSearch(f"memfit measures CUDA devices and the CPU, not {device}")
    if memory is None and not host.has_limit():
        raise CannotSearch(
            "the model is on the CPU, which needs a limit to search against, such as memory='4GiB'"
        )
    return host.HostRoom(memory, tensors)
