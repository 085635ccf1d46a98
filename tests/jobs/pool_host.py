"""Checks `memfit.install` in one process. Prints each check's name with its error, or null, as JSON.

The argument is a library built from pool_extension.c. The checks run in order: the first installs.
"""

import ctypes
import gc
import importlib.util
import io
import json
import os
import sys
import threading
import traceback

import memfit
import torch
from memfit._probe import pool
from torch import nn

MIB = 1 << 20
# Older releases catch the allocator's error, and throw a copy of its base class.
OUT_OF_MEMORY = torch.OutOfMemoryError if torch.__version__ >= "2.16" else RuntimeError
torch.set_num_threads(2)


def conv_net():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Dropout(), nn.Linear(512, 10))


def trained_weights():
    model = conv_net()
    attention = nn.TransformerEncoderLayer(10, 2, 64)
    optimizer = torch.optim.AdamW([*model.parameters(), *attention.parameters()])
    for size in (33, 48, 17, 40):
        optimizer.zero_grad()
        attention(model(torch.randn(8, 3, size, size))).square().mean().backward()
        optimizer.step()
    return [weight.detach().numpy().tobytes() for weight in optimizer.param_groups[0]["params"]]


def in_pool(tensor):
    return tensor.untyped_storage().data_ptr() in {address for address, _, _ in pool.live_blocks()}


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def raises(kind, function, *arguments):
    try:
        function(*arguments)
    except kind as error:
        return error.with_traceback(None)
    raise AssertionError(f"{function} did not raise {kind}")


def training_is_bit_identical_and_earlier_tensors_are_freed():
    earlier, without = torch.ones(100 * MIB, dtype=torch.uint8), trained_weights()
    memfit.install()
    assert trained_weights() == without
    assert pool.statistics().peak_requested_bytes > MIB
    assert not in_pool(earlier) and in_pool(earlier[:10] + 1)
    before = resident_bytes()
    del earlier
    assert before - resident_bytes() > 90 * MIB


def error_is_recognised():
    memfit.install(host_limit="16MiB")
    error = raises(OUT_OF_MEMORY, torch.empty, 5 * MIB)
    assert f"{20 * MIB} bytes" in str(error) and "limit 16.00 MiB" in str(error), error
    if importlib.util.find_spec("lightning"):
        from accelerate.utils import find_executable_batch_size
        from lightning.pytorch.utilities.memory import is_oom_error

        assert is_oom_error(error)
        fitted = find_executable_batch_size(lambda batch: len(torch.ones(batch, MIB)), 32)()
        assert 1 <= fitted <= 3
    memfit.install()
    raises(OUT_OF_MEMORY, torch.empty, 1 << 58)


def bad_limits_are_refused():
    for value, kind in [("8", ValueError), (-1, ValueError), (0.5, TypeError), (True, TypeError)]:
        raises(kind, memfit.install, value)
    kept = torch.empty(8 * MIB)
    assert "already need" in str(raises(ValueError, memfit.install, 8 * MIB))
    assert in_pool(kept) and pool.statistics().limit_bytes is None


def out_of_memory_sweep_leaks_nothing():
    model, images = conv_net(), torch.randn(16, 3, 96, 96)

    def gradients():
        try:
            model(images).sum().backward()
            return model[0].weight.grad.numpy().tobytes()
        finally:
            model.zero_grad()

    model.eval()
    expected = gradients()
    gc.collect()
    live, refused = pool.statistics().requested_bytes, 0
    for limit in range(8 * MIB, 200 * MIB, 2 * MIB):
        memfit.install(limit)
        pool.reset_peaks()
        try:
            assert gradients() == expected
            break
        except OUT_OF_MEMORY:
            refused += 1
        finally:
            assert pool.statistics().peak_held_bytes <= limit
        assert pool.statistics().requested_bytes == live, f"leaked under {limit}"
    else:
        raise AssertionError("no limit was enough")
    assert refused > 15


def forked_workers_run_beside_allocating_threads():
    stop, wrong = threading.Event(), []

    def churn(value):
        while not stop.is_set():
            tensors = [torch.full((size,), value) for size in (1, 100, 30_000)]
            wrong.extend(tensor for tensor in tensors if not tensor.eq(value).all())

    threads = [threading.Thread(target=churn, args=(value,)) for value in (1.0, 2.0)]
    for thread in threads:
        thread.start()
    try:
        data = torch.arange(64.0).repeat(1000, 1).T
        loader = torch.utils.data.DataLoader(
            data, 8, num_workers=2, multiprocessing_context="fork", timeout=120
        )
        for _ in range(2):
            assert torch.equal(torch.cat(list(loader)), data)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert not wrong


def storages_can_be_saved_shared_and_resized():
    tensor, file = torch.arange(1000), io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=True), tensor)
    assert in_pool(tensor.resize_(MIB)) and tensor[999] == 999 and tensor.data_ptr() % 64 == 0
    assert not in_pool(tensor.share_memory_()) and tensor[999] == 999
    assert torch.empty(0).data_ptr() == 0


def extension_loaded_later_uses_the_pool():
    extension = ctypes.CDLL(sys.argv[1])
    extension.take.restype = ctypes.c_void_p
    address = extension.take()
    assert (address, 12345) in [block[:2] for block in pool.live_blocks()]
    extension.give_back(ctypes.c_void_p(address))
    assert address not in [block[0] for block in pool.live_blocks()]


def recording_is_labelled_and_bounded():
    pool.set_label(7)
    pool.start_recording(3)
    addresses = [torch.empty(size).data_ptr() for size in (10, 20)]
    pool.stop_recording()
    words, dropped = pool.drain()
    events = [
        (pool.ALLOCATE, addresses[0], 40),
        (pool.FREE, addresses[0], 40),
        (pool.ALLOCATE, addresses[1], 80),
    ]
    assert list(words) == [word for event in events for word in (*event, 0, 7)]
    assert (dropped, pool.events_recorded()) == (1, 3)


def steady_loop_stays_close_to_its_tensors():
    pool.trim()
    pool.reset_peaks()
    for rows in (40, 64, 24, 56, 64):
        tensors = [torch.empty(rows + extra, MIB // 4) for extra in range(4)]
        del tensors
    figures = pool.statistics()
    assert figures.peak_held_bytes <= 1.15 * figures.peak_requested_bytes
    pool.trim()
    assert pool.statistics().held_bytes <= 8 * MIB


results = {}
for check in [
    training_is_bit_identical_and_earlier_tensors_are_freed,
    error_is_recognised,
    bad_limits_are_refused,
    out_of_memory_sweep_leaks_nothing,
    forked_workers_run_beside_allocating_threads,
    storages_can_be_saved_shared_and_resized,
    extension_loaded_later_uses_the_pool,
    recording_is_labelled_and_bounded,
    steady_loop_stays_close_to_its_tensors,
]:
    try:
        results[check.__name__] = check()
    except Exception:
        results[check.__name__] = traceback.format_exc()
    memfit.install()
print(json.dumps(results))
