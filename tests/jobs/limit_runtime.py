"""Starts NVIDIA's own CUDA runtime, and reads from its memory which driver functions it was given."""

import ctypes
import sysconfig
from pathlib import Path

(path,) = Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib/libcudart.so.1[23]")
runtime = ctypes.CDLL(str(path))
# It makes all its look-ups, and then stops at an undocumented table that the null GPU does not have.
assert runtime.cudaGetDeviceCount(ctypes.byref(ctypes.c_int())) != 0

words, follows_runtime = set(), False
for line in Path("/proc/self/maps").read_text().splitlines():
    span, access, _, _, _, *file = line.split(maxsplit=5)
    is_runtime = file == [str(path.resolve())]
    # A library's zeroed data is the nameless mapping after its last.
    if access.startswith("rw") and (is_runtime or (follows_runtime and not file)):
        start, end = (int(address, 16) for address in span.split("-"))
        words.update(memoryview(ctypes.string_at(start, min(end - start, 1 << 20))).cast("Q"))
    follows_runtime = is_runtime

limit, driver = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libmemfit_driver.so")


def address(library, name):
    return ctypes.cast(library[name], ctypes.c_void_p).value


for name in [
    "cuMemAlloc_v2",
    "cuMemAllocPitch_v2",
    "cuMemAllocManaged",
    "cuMemFree_v2",
    "cuMemGetInfo_v2",
    "cuDeviceTotalMem_v2",
    "cuMemAllocAsync",
    "cuMemAllocAsync_ptsz",
    "cuMemAllocFromPoolAsync",
    "cuMemAllocFromPoolAsync_ptsz",
    "cuMemFreeAsync",
    "cuMemPoolCreate",
    "cuMemPoolTrimTo",
    "cuDevicePrimaryCtxRetain",
    "cuGetProcAddress_v2",
]:
    assert address(limit, name) in words, name
    assert address(driver, name) not in words, name
assert address(limit, "cuLaunchKernel") == address(driver, "cuLaunchKernel")
assert address(driver, "cuLaunchKernel") in words
print(path.name)
