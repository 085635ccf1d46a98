"""The graphs that wait for a backward pass, and what stands in for that of a skipped call.

The job's own loss and backward pass run on a skipped call's output. If its step turns out to be new while the
graph waits, the call is made after all, so that what it would have saved is there.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .. import events
from ..outline import rebuild
from ..tensors import tensors_within
from .gradients import Gradients, blank
from .outputs import Output, tensors_of

_C: Any = torch._C
_graphs: list[weakref.ref[Graph]] = []


def autocast_state() -> torch.dtype | None:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None


def waiting() -> list[Graph]:
    """Oldest first."""
    graphs = [graph for reference in _graphs if (graph := reference()) and graph.is_waiting]
    _graphs[:] = map(weakref.ref, graphs)
    return graphs


class Graph:
    """That of one call. Its nodes keep this alive."""

    def __init__(self, key: int) -> None:
        self.key, self.is_waiting = key, True
        # What a real run would have in use for it, and this one has not.
        self.missing_bytes = 0
        _graphs.append(weakref.ref(self))

    @classmethod
    def watch(cls, key: int, output: Any) -> None:
        """For a call that ran."""
        if nodes := [tensor.grad_fn for tensor in tensors_within(output) if tensor.grad_fn is not None]:
            graph = cls(key)
            for node in nodes:
                node.register_prehook(graph.on_backward)

    def on_backward(self, _gradients: Any) -> None:
        self.is_waiting = _C._autograd._get_current_graph_task_keep_graph()


def stand_in(key: int, output: Output, gradients: Gradients, call: Any, arguments: list[Tensor]) -> Any:
    """`call` is the module, what runs it, and its positional and named arguments."""
    if not any(part.requires_grad for part in output.parts):
        return output.fill([part.make() for part in output.parts])
    graph = SkippedGraph(key, output, gradients, call, arguments)
    with torch.enable_grad():
        return output.fill(_Node.apply(graph, _anchor(), *graph.inputs))


class SkippedGraph(Graph):
    def __init__(
        self, key: int, output: Output, gradients: Gradients, call: Any, arguments: list[Tensor]
    ) -> None:
        super().__init__(key)
        self.call, self.parts, self._gradients = call, output.parts, gradients
        self.inputs = list({id(tensor): tensor for tensor in arguments if tensor.requires_grad}.values())
        self._input_forms = [(tensor.shape, tensor.dtype, tensor.device) for tensor in self.inputs]
        # It keeps the arguments, which the real graph may not.
        held = sum(tensor.nbytes for tensor in arguments if tensor.is_cuda and not tensor.is_sparse)
        self.missing_bytes, self._autocast = output.saved_bytes - held, autocast_state()
        # Once the call has been made: its inputs, and where its graph begins for each output.
        self._real: tuple[list[Tensor], list[Any]] = ([], [])

    def make_real(self) -> None:
        (root, run, args, kwargs), self.call, self.missing_bytes = self.call, None, 0
        leaves, self.inputs = {id(tensor): tensor.detach().requires_grad_() for tensor in self.inputs}, []
        if leaves:
            args, kwargs = rebuild((args, kwargs), lambda tensor: leaves.get(id(tensor), tensor))
        autocast = torch.autocast("cuda", self._autocast, enabled=self._autocast is not None)
        with events.inside_model(), torch.inference_mode(False), torch.enable_grad(), autocast:
            outputs = tensors_of(run(root, *args, **kwargs))
            # The job holds outputs of this size already.
            edges = [get_gradient_edge(it) if it.requires_grad else None for it in outputs]
        self._real = list(leaves.values()), edges

    def backward(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        call, (leaves, edges) = self.call, self._real
        self.on_backward(gradients)
        if not self.is_waiting:
            self.call, self.inputs, self._real = None, [], ([], [])
        # It is not valid within `torch.autograd.grad`, which leaves the weights' gradients alone.
        accumulates = torch.autograd._is_checkpoint_valid()  # type: ignore[no-untyped-call]
        if call is not None:
            if accumulates:
                self._gradients.give(call[0])
            made = [
                torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in self._input_forms
            ]
            return [blank(tensor).requires_grad_(torch.is_grad_enabled()) for tensor in made]
        pairs = [pair for pair in zip(edges, gradients) if pair[0] is not None and pair[1] is not None]
        outputs, given = [edge for edge, _ in pairs], [gradient for _, gradient in pairs]
        if not pairs or not (accumulates or leaves):
            return [None] * len(self._input_forms)
        modes = (self.is_waiting, torch.is_grad_enabled())
        if not accumulates:
            return torch.autograd.grad(outputs, leaves, given, *modes, allow_unused=True)
        torch.autograd.backward(outputs, given, *modes)
        results = [leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
        return results


@functools.cache
def _anchor() -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros((), device="cpu", requires_grad=True)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graph: SkippedGraph, *_: Tensor) -> tuple[Tensor, ...]:
        context.graph = graph
        context.set_materialize_grads(False)
        outputs = tuple(part.make() for part in graph.parts)
        context.mark_non_differentiable(
            *(it for it, part in zip(outputs, graph.parts) if not part.requires_grad)
        )
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None, None, *context.graph.backward(gradients))
