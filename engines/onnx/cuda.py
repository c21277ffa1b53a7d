"""All that the ONNX engine needs to know about CUDA itself. Nothing here needs torch."""

import ctypes
import functools
import re

import onnxruntime as ort

from sightserve.engines.arrays import Arrays
from sightserve.engines.errors import StartupError

CUDA = "CUDAExecutionProvider"
# Flash, memory-efficient and plain attention. Not cuDNN's, which builds a plan for each new shape.
PROVIDER_DEFAULTS = {"sdpa_kernel": str(1 | 2 | 16)}
SESSION_ENTRIES = {
    "session.record_ep_graph_assignment_info": "1",
    # Weights stay out of the arena, which grows by doubling and would keep the excess from the KV cache.
    "session.use_device_allocator_for_initializers": "1",
}
# Plain MatMul is not among them: CUDA has it in every type, so it is on the CPU only for work on shapes.
_HEAVY = re.compile("Attention|MatMul.|.MatMul|Gemm|Conv")
_COMPUTE_CAPABILITY_MAJOR = 75  # from cuda.h


def has_cuda() -> bool:
    """The GPU wheel lists the provider whether or not there is a device."""
    if CUDA not in ort.get_available_providers():
        return False
    count = ctypes.c_int()
    try:
        _ask_driver("cuInit", 0)
        _ask_driver("cuDeviceGetCount", ctypes.byref(count))
    except (OSError, StartupError):
        return False
    return count.value > 0


@functools.cache
def load_libraries() -> None:
    """Those that pip installs, as it does with torch, are not on the loader's path."""
    ort.preload_dlls()


def free_bytes(index: int) -> int:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _ask_context(index, "cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value


def has_flash_attention(index: int) -> bool:
    major = ctypes.c_int()
    _ask_driver("cuDeviceGetAttribute", ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, _device(index))
    return major.value >= 8


class ArraysBesideGpus(Arrays):
    """Logits are on the host, but whether more will come depends on these devices."""

    def __init__(self, indices: set[int]) -> None:
        self._indices = indices

    def check(self) -> None:
        for index in self._indices:
            _ask_context(index, "cuCtxSynchronize")


def refuse_fallback(session: ort.InferenceSession, filename: str) -> None:
    """The runtime gives the CPU whatever CUDA has no kernel for. Attention would copy the cache each step."""
    for part in session.get_provider_graph_assignment_info():
        heavy = [node.op_type for node in part.get_nodes() if _HEAVY.search(node.op_type)]
        if heavy and part.ep_name == "CPUExecutionProvider":
            raise StartupError(
                f"CUDA cannot run the {heavy[0]} of {filename} in its types. Use a model made for a GPU, "
                "as `sightserve export --device cuda` makes them, or use --device cpu."
            )


def _device(index: int) -> ctypes.c_int:
    device = ctypes.c_int()
    _ask_driver("cuDeviceGet", ctypes.byref(device), index)
    return device


def _ask_context(index: int, function: str, *arguments: object) -> None:
    device, context = _device(index), ctypes.c_void_p()
    _ask_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)  # the one that sessions use
    _ask_driver("cuCtxPushCurrent_v2", context)
    _ask_driver(function, *arguments)
    _ask_driver("cuCtxPopCurrent_v2", ctypes.byref(context))
    _ask_driver("cuDevicePrimaryCtxRelease_v2", device)


def _ask_driver(function: str, *arguments: object) -> None:
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise StartupError(f"The CUDA driver's {function} failed with status {status}.")
