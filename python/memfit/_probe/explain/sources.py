"""Where allocator events come from."""

from __future__ import annotations

import array
import heapq
import inspect
from typing import Any, Protocol

import torch

from .. import pool
from .patches import Patches
from .sites import Line, Stacks

_C: Any = torch._C

ALLOCATE, FREE_REQUESTED, FREE = range(3)
HOST = 255
_ACTIONS = {
    "alloc": ALLOCATE,
    "free_requested": FREE_REQUESTED,
    "free_completed": FREE,
    "segment_alloc": 3,
    "segment_free": 4,
    "segment_map": 5,
    "segment_unmap": 6,
    "oom": 7,
}
_LEAST_BYTES_FOR_A_STACK = 1 << 16
_MOST_UNDRAINED_EVENTS = 1 << 24


class Source(Protocol):
    backend: str  # The dispatch key of the operators that allocate from it.

    def start(self, stacks: Stacks) -> None: ...

    def position(self) -> int:
        """How far the recording has come: in allocations on a GPU, and in events on the host."""

    def live_bytes(self) -> int: ...

    def drain(self) -> bytes:
        """The events since the last call: `action | device << 8 | stack << 16`, address, size, stream."""

    def stop(self) -> dict[str, Any]:
        """Follows a last `drain`. The `segments` and `blocks` that are left, if they are known."""


class CudaSource:
    """The history that PyTorch's caching allocator keeps."""

    backend = "CUDA"

    def start(self, stacks: Stacks) -> None:
        if _C._cuda_getAllocatorBackend() != "native":
            raise RuntimeError(
                "only PyTorch's own caching allocator keeps a history; "
                "take `backend:` out of PYTORCH_CUDA_ALLOC_CONF, and use no pluggable allocator"
            )
        torch.cuda.init()  # type: ignore[no-untyped-call]
        self._stacks = stacks
        self._devices = range(_C._cuda_getDeviceCount())
        self._record: Any = torch.cuda.memory._record_memory_history_impl
        self._segments: list[dict[str, Any]] = []
        self._patches = Patches()
        self._offset = 0
        # No operator is seen for a bare `torch.empty`, so its line comes from PyTorch's stacks.
        # They are slow to read, and are kept only until the first drain.
        self._restart("alloc")
        self._offset = -self.position()

        reset = _C._cuda_resetAccumulatedMemoryStats

        def reset_and_keep_count(device: int) -> None:
            before = self.position()
            reset(device)
            self._offset += before - self.position()

        self._patches.set(_C, "_cuda_resetAccumulatedMemoryStats", reset_and_keep_count)
        # The job's own calls would cut the history short.
        for name in ("_record_memory_history_impl", "_record_memory_history_legacy"):
            self._patches.set(torch.cuda.memory, name, lambda *_, **__: None)

    def position(self) -> int:
        count = self._offset
        for device in self._devices:
            count += _C._cuda_memoryStats(device)["allocation"]["all"]["allocated"]
        return count

    def live_bytes(self) -> int:
        return sum(
            _C._cuda_memoryStats(device)["requested_bytes"]["all"]["current"] for device in self._devices
        )

    def drain(self) -> bytes:
        snapshot = torch.cuda.memory._snapshot()
        self._restart(None)
        self._segments = snapshot["segments"]
        traces = [
            [(event, device) for event in trace] for device, trace in enumerate(snapshot["device_traces"])
        ]
        words = array.array("Q")
        for event, device in heapq.merge(*traces, key=lambda pair: pair[0].get("time_us", 0)):
            action = _ACTIONS.get(event["action"])
            if action is None:
                continue
            head, size = action | device << 8, event["size"]
            if action == ALLOCATE and size >= _LEAST_BYTES_FOR_A_STACK and event.get("frames"):
                head |= self._stack_outside_operators(event["frames"]) << 16
            words.extend((head, event.get("addr") or event.get("device_free", 0), size, event["stream"]))
        return words.tobytes()

    def stop(self) -> dict[str, Any]:
        self._patches.undo()
        self._clear()
        segments, blocks = [], []
        for segment in self._segments:
            device, stream = segment["device"], segment["stream"]
            shape = {
                "address": segment["address"],
                "size": segment["total_size"],
                "stream": stream,
                "small": segment["segment_type"] == "small",
                "expandable": segment["is_expandable"],
                "private": any(segment["segment_pool_id"]),
            }
            segments.append((device, shape))
            blocks += [
                (device, block["address"], block["requested_size"], block["size"], stream)
                for block in segment["blocks"]
                if block["state"] != "inactive"
            ]
        return {"segments": segments, "blocks": blocks}

    def _stack_outside_operators(self, frames: list[dict[str, Any]]) -> int:
        if frames[0]["name"] == "launch":
            return 0
        return self._stacks.of_lines(
            Line(frame["filename"], frame["line"], frame["name"]) for frame in frames
        )

    def _clear(self) -> None:
        can_be_asked = "clear_history" in inspect.signature(self._record).parameters
        self._record(None, None, "python", **({"clear_history": True} if can_be_asked else {}))

    def _restart(self, context: str | None) -> None:
        self._clear()
        self._record("all", context, "python")


class PoolSource:
    """The events of memfit's pool, as PyTorch's allocator of host RAM."""

    backend = "CPU"

    def start(self, stacks: Stacks) -> None:
        pool.install()
        pool.start_recording(_MOST_UNDRAINED_EVENTS)

    def position(self) -> int:
        return pool.events_recorded()

    def live_bytes(self) -> int:
        return pool.statistics().requested_bytes

    def drain(self) -> bytes:
        words, _ = pool.drain()
        del words[4::5]
        actions = (ALLOCATE if action == pool.ALLOCATE else FREE for action in words[::4])
        words[::4] = array.array("Q", (action | HOST << 8 for action in actions))
        return words.tobytes()

    def stop(self) -> dict[str, Any]:
        blocks = [(HOST, address, size, 0, 0) for address, size, _ in pool.live_blocks()]
        pool.stop_recording()
        return {"segments": [], "blocks": blocks}
