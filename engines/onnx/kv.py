"""The KV cache as ONNX Runtime's graphs take it."""

from typing import Any

import numpy as np
import onnxruntime as ort

from sightserve.engines.kv_memory import HostKV, KVShape


class BoundKV:
    """Slots on the search device, bound by address so that attention appends in place."""

    def __init__(
        self, shape: KVShape, num_slots: int, capacity: int, dtype: np.dtype[Any], device: str
    ) -> None:
        self._sizes = (shape.num_heads, capacity, shape.head_size)
        self._slot_bytes = shape.num_heads * capacity * shape.head_size * dtype.itemsize
        self._dtype, self._device = dtype, device
        self.host = HostKV(shape, num_slots, capacity, dtype)
        # On the CPU these share the host's memory. Elsewhere they are copies of its untouched zeros.
        self._values = [ort.OrtValue.ortvalue_from_numpy(tensor, device) for tensor in self.host.tensors]

    def bind(self, binding: ort.IOBinding, index: int, past: str, present: str, slots: range) -> None:
        address = self._values[index].data_ptr() + slots.start * self._slot_bytes
        tensor = (self._device, 0, self._dtype, (len(slots), *self._sizes), address)
        binding.bind_input(past, *tensor)
        binding.bind_output(present, *tensor)

    def keep(self, slot: int, source: int, length: int) -> None:
        if self._device == "cpu":
            self.host.keep(slot, source, length)
