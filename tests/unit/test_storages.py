"""A mark stays with one storage, and keeps neither its memory nor a use of it."""

import weakref

import numpy
import torch
from memfit._probe.values import storages


def test_a_mark_covers_views_and_outlives_the_tensor():
    assert storages.can_mark()
    tensor = torch.empty(8)
    storages.mark(tensor)
    part = tensor.detach()[2:]
    del tensor
    assert storages.is_marked(part) and not storages.is_marked(part.clone())


def test_a_mark_holds_no_memory():
    array = numpy.zeros(8)
    tensor, alive = torch.from_numpy(array), weakref.ref(array)
    storages.mark(tensor)
    assert torch._C._storage_Use_Count(torch._C._storage_address(tensor)) == 1
    del tensor, array
    assert alive() is None


def test_no_later_storage_inherits_a_mark_and_dead_marks_are_swept():
    kept = torch.empty(8)
    storages.mark(kept)
    for _ in range(20_000):
        tensor = torch.empty(8)
        assert not storages.is_marked(tensor)
        storages.mark(tensor)
    assert storages.is_marked(kept) and len(storages.marked) < 5000
