"""Calls the driver, the runtime and NVML directly, and checks their rules.

It expects a 1 GiB card with 100 MiB of overhead. Its argument names the check.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p

MIB = 1 << 20
GRANULE = 2 * MIB
ROOM = 924 * MIB
INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_CONTEXT, NOT_FOUND = 1, 2, 3, 201, 500


class Library:
    """Passes integers as 64 bits."""

    def __init__(self, name):
        self.library = ctypes.CDLL(name)

    def __getattr__(self, name):
        function = getattr(self.library, name)
        return lambda *arguments: function(*(c_size_t(a) if isinstance(a, int) else a for a in arguments))


driver, runtime, nvml = Library("libcuda.so.1"), Library(None), Library("libnvidia-ml.so.1")


def made(function, *arguments):
    result = c_size_t()
    assert function(byref(result), *arguments) == 0
    return result.value


def free_bytes():
    return made(runtime.cudaMemGetInfo, None)


def start_up():
    address = c_size_t()
    assert driver.cuMemAlloc_v2(byref(address), MIB) == NOT_INITIALIZED
    assert driver.cuInit(0) == 0
    assert driver.cuMemAlloc_v2(byref(address), MIB) == INVALID_CONTEXT
    assert driver.cuCtxPushCurrent_v2(made(driver.cuDevicePrimaryCtxRetain, 0)) == 0
    assert made(driver.cuDeviceTotalMem_v2, 0) == 1024 * MIB
    assert made(driver.cuMemAlloc_v2, 3 * MIB) % GRANULE == 0
    assert made(driver.cuMemGetInfo_v2, None) == ROOM - 4 * MIB
    assert driver.cuDevicePrimaryCtxRelease_v2(0) == 0
    assert free_bytes() == ROOM


def errors():
    address = made(runtime.cudaMalloc, ROOM)
    for too_much in (1, 2**64 - 1):
        assert runtime.cudaMalloc(byref(c_size_t()), too_much) == OUT_OF_MEMORY
    elsewhere = []
    thread = threading.Thread(target=lambda: elsewhere.append(runtime.cudaGetLastError()))
    thread.start()
    thread.join()
    assert [*elsewhere, runtime.cudaGetLastError(), runtime.cudaGetLastError()] == [0, OUT_OF_MEMORY, 0]
    assert runtime.cudaMemset(address + ROOM - 1, 1, 2) == INVALID_VALUE
    assert runtime.cudaMalloc(None, MIB) == runtime.cudaFree(address + 512) == INVALID_VALUE
    assert [runtime.cudaFree(address), runtime.cudaFree(address)] == [0, INVALID_VALUE]
    assert runtime.cudaMemset(address, 1, 1) == INVALID_VALUE


def virtual_memory():
    properties, access = (c_int * 8)(1, 0, 1, 0), (c_int * 3)(1, 0, 3)
    assert free_bytes() == ROOM
    assert made(driver.cuMemGetAllocationGranularity, properties, 0) == GRANULE
    start = made(driver.cuMemAddressReserve, 4 * GRANULE, 0, 0, 0)
    handle = made(driver.cuMemCreate, 2 * GRANULE, properties, 0)
    assert driver.cuMemCreate(byref(c_size_t()), ROOM, properties, 0) == OUT_OF_MEMORY
    assert driver.cuMemMap(start, 2 * GRANULE, 0, handle, 0) == 0
    refused = [
        driver.cuMemAddressReserve(byref(c_size_t()), 100, 0, 0, 0),
        driver.cuMemAddressReserve(byref(c_size_t()), GRANULE, 3, 0, 0),
        driver.cuMemCreate(byref(c_size_t()), MIB, properties, 0),
        driver.cuMemMap(start + GRANULE, 2 * GRANULE, 0, handle, 0),  # mapped already
        driver.cuMemMap(start + 3 * GRANULE, 2 * GRANULE, 0, handle, 0),  # past the reservation
        driver.cuMemMap(start + 2 * GRANULE, GRANULE, GRANULE, handle, 0),  # an offset
        driver.cuMemsetD8_v2(start, 7, 1),  # no access yet
        driver.cuMemSetAccess(start, 3 * GRANULE, access, 1),  # not all mapped
        driver.cuMemUnmap(start, GRANULE),  # part of a mapping
        driver.cuMemAddressFree(start, 4 * GRANULE),  # still mapped
        driver.cuMemFree_v2(start),
    ]
    assert refused == [INVALID_VALUE] * len(refused), refused

    # Contents move with the handle, and access does not.
    assert driver.cuMemSetAccess(start, 2 * GRANULE, access, 1) == driver.cuMemsetD8_v2(start + 9, 7, 2) == 0
    moved = start + 2 * GRANULE
    assert driver.cuMemUnmap(start, 2 * GRANULE) == driver.cuMemMap(moved, 2 * GRANULE, 0, handle, 0) == 0
    assert driver.cuMemsetD8_v2(moved, 7, 1) == INVALID_VALUE
    assert ctypes.string_at(moved + 8, 4) == b"\0\7\7\0"

    assert [driver.cuMemRelease(handle), driver.cuMemRelease(handle)] == [0, INVALID_VALUE]
    assert free_bytes() == ROOM - 2 * GRANULE
    assert driver.cuMemUnmap(moved, 2 * GRANULE) == 0
    assert free_bytes() == ROOM
    assert driver.cuMemAddressFree(start, GRANULE) == INVALID_VALUE
    assert driver.cuMemAddressFree(start, 4 * GRANULE) == 0


def pools():
    address = made(runtime.cudaMallocAsync, 40 * MIB, 0)
    assert runtime.cudaFreeAsync(address, 0) == 0
    assert free_bytes() == ROOM - 64 * MIB
    assert runtime.cudaDeviceSynchronize() == 0
    assert free_bytes() == ROOM


def callbacks():
    threads = []
    callback = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: threads.append(threading.get_ident()))
    stream, graph = made(runtime.cudaStreamCreate), c_size_t()
    assert runtime.cudaStreamBeginCapture(stream, 0) == runtime.cudaLaunchHostFunc(stream, callback, 0) == 0
    assert runtime.cudaStreamSynchronize(stream) == 900
    assert runtime.cudaStreamEndCapture(stream, byref(graph)) == runtime.cudaStreamSynchronize(stream) == 0
    assert threads == []
    assert runtime.cudaGraphLaunch(made(runtime.cudaGraphInstantiateWithFlags, graph, 0), stream) == 0
    assert runtime.cudaLaunchHostFunc(stream, callback, 0) == runtime.cudaStreamSynchronize(stream) == 0
    assert len(threads) == 2
    assert threading.get_ident() not in threads


def look_up():
    def address(name):
        return ctypes.cast(getattr(driver.library, name), c_void_p).value

    assert made(lambda out: driver.cuGetProcAddress(b"cuMemAlloc", out, 12000, 0)) == address("cuMemAlloc_v2")
    for version, name in ((12000, "cuCtxGetDevice"), (13000, "cuCtxGetDevice_v2")):
        assert made(lambda out, v=version: driver.cuGetProcAddress(b"cuCtxGetDevice", out, v, 0)) == address(
            name
        )
    found, outcome = c_size_t(1), c_int()
    assert driver.cuGetProcAddress_v2(b"cuNoSuchCall", byref(found), 12000, 0, byref(outcome)) == NOT_FOUND
    assert (found.value, outcome.value) == (0, 1)


def hold():
    """A neighbour: takes 600 MiB, then ends as its parent tells it."""
    made(runtime.cudaMalloc, 600 * MIB)
    print(flush=True)
    if input() == "exec":
        os.execlp("sh", "sh", "-c", "echo; read line")
    os._exit(0)


def neighbours():
    device, count, entries = c_size_t(), c_uint(4), (c_size_t * 12)()
    assert nvml.nvmlInit_v2() == nvml.nvmlDeviceGetHandleByIndex_v2(0, byref(device)) == 0
    for ending in ("kill", "exit", "exec"):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, __file__, "hold"], **pipes) as neighbour:
            neighbour.stdout.readline()
            assert runtime.cudaMalloc(byref(c_size_t()), 600 * MIB) == OUT_OF_MEMORY
            assert nvml.nvmlDeviceGetComputeRunningProcesses_v3(device, byref(count), entries) == 0
            assert (count.value, entries[0], entries[1]) == (1, neighbour.pid, 600 * MIB)
            if ending == "kill":
                neighbour.send_signal(signal.SIGKILL)
            else:
                print(ending, file=neighbour.stdin, flush=True)
            neighbour.stdout.readline() if ending == "exec" else neighbour.wait()
            assert free_bytes() == ROOM, ending


def in_fork(check):
    child = os.fork()
    if child == 0:
        os._exit(0 if check() else 1)
    assert os.waitpid(child, 0)[1] == 0


def forks():
    assert made(runtime.cudaGetDeviceCount) == made(nvml.nvmlDeviceGetCount_v2) == 1
    in_fork(lambda: made(runtime.cudaMalloc, ROOM))
    address = made(runtime.cudaMalloc, 100 * MIB)
    in_fork(lambda: runtime.cudaFree(address) == driver.cuInit(0) == NOT_INITIALIZED)
    assert free_bytes() == ROOM - 100 * MIB


def management():
    import pynvml

    pynvml.nvmlInit()
    device = pynvml.nvmlDeviceGetHandleByUUID(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(0)))
    made(runtime.cudaMalloc, 50 * MIB)
    for info in (
        pynvml.nvmlDeviceGetMemoryInfo(device),
        pynvml.nvmlDeviceGetMemoryInfo(device, pynvml.nvmlMemory_v2),
    ):
        assert (info.total, info.used, info.free) == (1024 * MIB, 150 * MIB, ROOM - 50 * MIB)
    assert "T4" in pynvml.nvmlDeviceGetName(device)
    assert pynvml.nvmlDeviceGetCudaComputeCapability(device) == (7, 5)
    assert (
        pynvml.nvmlDeviceGetIndex(
            pynvml.nvmlDeviceGetHandleByPciBusId(pynvml.nvmlDeviceGetPciInfo(device).busId)
        )
        == 0
    )
    assert [(p.pid, p.usedGpuMemory) for p in pynvml.nvmlDeviceGetComputeRunningProcesses(device)] == [
        (os.getpid(), 50 * MIB)
    ]


def limited():
    """Under a library in front that shows a tenth of the memory and refuses large allocations."""
    properties = (c_size_t * 129)()
    assert runtime.cudaGetDeviceProperties(properties, 0) == 0
    assert properties[36] == 1024 * MIB // 10
    assert runtime.cudaMalloc(byref(c_size_t()), 200 * MIB) == OUT_OF_MEMORY
    made(runtime.cudaMalloc, 24 * MIB)
    assert free_bytes() == 90 * MIB


def missing():
    name = sys.argv[2]
    if name == "cuArrayCreate":
        found = made(lambda out: driver.cuGetProcAddress(c_char_p(name.encode()), out, 12000, 0))
        ctypes.CFUNCTYPE(c_int)(found)()
    getattr(runtime, name)()


globals()[sys.argv[1]]()
