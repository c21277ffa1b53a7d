"""The KV cache as ONNX Runtime's graphs take it."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime as ort

from sightserve.engines.kv_memory import DeviceMemory, HostKV, KVShape
from sightserve.engines.onnx import cuda
from sightserve.engines.onnx.tensors import Array, Device, DeviceTensor, lasting_zeros

Homes = dict[int, Device | None]  # for each of the cache's tensors, the device of the stage that attends


def device_memory(homes: Homes) -> DeviceMemory | None:
    """As if all layers were on the device that has least room for its share of them."""
    shares = Counter(device for device in homes.values() if device)
    rooms = [cuda.free_bytes(device.number) * len(homes) // count for device, count in shares.items()]
    return DeviceMemory(min(rooms), is_paged=False) if rooms else None


class BoundKV:
    """Slots bound by address, so that attention appends in place."""

    def __init__(
        self, shape: KVShape, num_slots: int, capacity: int, dtype: np.dtype[Any], homes: Homes
    ) -> None:
        sizes = (num_slots, shape.num_heads, capacity, shape.head_size)
        self._host: HostKV | None = None
        self.arrays: dict[int, Array] = {}  # those on the host
        self._tensors: dict[int, DeviceTensor] = {}
        for device in set(homes.values()):
            indices = [index for index, home in homes.items() if home == device]
            if device:
                # Attention may multiply what lies past a row's end by nought, and a NaN would survive that.
                tensors = lasting_zeros(len(indices), sizes, dtype, device)
            else:
                layers = replace(shape, num_layers=math.ceil(len(indices) / 2))
                self._host = HostKV(layers, num_slots, capacity, dtype)
                self.arrays = dict(zip(indices, self._host.tensors, strict=False))
                views = map(ort.OrtValue.ortvalue_from_numpy, self.arrays.values())
                tensors = [DeviceTensor(view, Device("cpu")) for view in views]
            self._tensors |= zip(indices, tensors, strict=True)

    def bind(self, binding: ort.IOBinding, index: int, past: str, present: str, slots: range) -> None:
        address = self._tensors[index].slots(slots)
        binding.bind_input(past, *address)
        binding.bind_output(present, *address)

    def keep(self, slot: int, source: int, length: int) -> None:
        if self._host:
            self._host.keep(slot, source, length)
        if length and source != slot:
            for index in self._tensors.keys() - self.arrays.keys():
                self._tensors[index].copy_prefix(slot, source, length)
