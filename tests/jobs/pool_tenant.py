"""Allocates with TensorFlow or JAX when told to, says how it went, and holds on until its input ends."""

import ctypes
import itertools
import json
import sys

PIECE_MIB = 16
ELEMENTS = PIECE_MIB << 18
framework, wanted = sys.argv[1:]

if framework == "tensorflow":
    # TensorFlow imports these if it can, which takes seconds.
    sys.modules.update(jax=None, keras=None)
    import tensorflow as tf

    def allocate():
        with tf.device("/GPU:0"):
            return tf.fill([ELEMENTS], 1.0)
else:
    import jax.numpy as jnp

    def allocate():
        return jnp.ones(ELEMENTS, "float32").block_until_ready()


def bytes_on_card():
    """What NVML says that this process holds."""
    nvml = ctypes.CDLL("libnvidia-ml.so.1")
    card, count, processes = ctypes.c_void_p(), ctypes.c_uint(16), (ctypes.c_uint64 * 3 * 16)()
    nvml.nvmlInit_v2()
    nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(card))
    nvml.nvmlDeviceGetComputeRunningProcesses_v3(card, ctypes.byref(count), processes)
    return sum(size for process, size, _ in processes[: count.value] if process == ctypes.CDLL(None).getpid())


sys.stdin.readline()
pieces, error = [], None
try:
    for _ in itertools.count() if wanted == "all" else range(int(wanted) // PIECE_MIB):
        pieces.append(allocate())
except Exception as raised:
    error = f"{type(raised).__name__}: {raised}"
print(json.dumps({"mib": len(pieces) * PIECE_MIB, "card_bytes": bytes_on_card(), "error": error}), flush=True)
sys.stdin.read()
sys.exit(bool(error))
