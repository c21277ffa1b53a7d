"""Tensors on the host or on a device, and the few things that the pipeline does to them.

Python cannot index a device's memory, so there each operation is a graph of a node or two, which any
provider can run.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from sightserve.engines.tiles import Floats, Indices

Array = NDArray[Any]

_HEADER = '<ir_version: 11, opset_import: ["" : 24]> operation '
# TYPE is the tensor's own. TensorScatter writes in place when `before` and `after` share an address.
_TAKE_ROWS = """(TYPE[n, width] rows, int64[a, b] index) => (TYPE[a, b, width] after) {
    after = Gather(rows, index)
}"""
_WRITE_ROWS = """(TYPE[1, n, width] before, float[1, m, width] rows, int64[1] offset)
    => (TYPE[1, n, width] after) {
    converted = CastLike(rows, before)
    after = TensorScatter(before, converted, offset)
}"""
_COPY_PREFIX = """(TYPE[1, h, c, d] before, TYPE[1, h, c, d] source, int64[1] length)
    => (TYPE[1, h, c, d] after) <int64[1] start = {0}, int64[1] axis = {2}> {
    prefix = Slice(source, start, length, axis)
    after = TensorScatter(before, prefix)
}"""
_CLEAR = """(int64[4] shape) => (TYPE[1, h, c, d] after) <TYPE zero = {0}> {
    after = Expand(zero, shape)
}"""


class Device(NamedTuple):
    kind: str  # as the runtime spells it
    number: int = 0


class Address(NamedTuple):
    """What a binding takes. It neither checks the memory nor keeps it alive."""

    kind: str
    number: int
    element_type: int
    shape: tuple[int, ...]
    pointer: int


class DeviceTensor:
    def __init__(self, value: ort.OrtValue, device: Device) -> None:
        self._value, self.device = value, device
        self.shape: tuple[int, ...] = tuple(value.shape())
        self.type: str = value.data_type()
        self.address = Address(*device, value.element_type(), self.shape, value.data_ptr())

    def numpy(self) -> Array:
        array: Array = self._value.numpy()
        return array

    def slots(self, slots: range) -> Address:
        """A run along the first axis."""
        offset = slots.start * self._value.tensor_size_in_bytes() // self.shape[0]
        return self.address._replace(
            shape=(len(slots), *self.shape[1:]), pointer=self.address.pointer + offset
        )

    def clear(self) -> None:
        for slot in range(self.shape[0]):  # one at a time, since kernels count elements in 32 bits
            part = self.slots(range(slot, slot + 1))
            self._run(_CLEAR, part, shape=np.array(part.shape))

    def copy_prefix(self, slot: int, source: int, length: int) -> None:
        """In [slots, heads, capacity, head]."""
        target, origin = (self.slots(range(index, index + 1)) for index in (slot, source))
        self._run(_COPY_PREFIX, target, before=target, source=origin, length=np.array([length]))

    def take_rows(self, index: Indices) -> "DeviceTensor":
        rows = self.address._replace(shape=(math.prod(self.shape[:-1]), self.shape[-1]))
        return DeviceTensor(self._run(_TAKE_ROWS, None, rows=rows, index=index), self.device)

    def write_rows(self, offset: int, rows: Floats) -> None:
        flat = self.address._replace(shape=(1, math.prod(self.shape[:-1]), self.shape[-1]))
        self._run(_WRITE_ROWS, flat, before=flat, rows=rows[None], offset=np.array([offset]))

    def _run(self, graph: str, after: Address | None, **inputs: Address | Array) -> ort.OrtValue:
        session = _open_once(graph, self.type[len("tensor(") : -1], self.device)
        binding = session.io_binding()
        for name, value in inputs.items():
            if isinstance(value, Address):
                binding.bind_input(name, *value)
            else:
                binding.bind_cpu_input(name, np.ascontiguousarray(value))
        binding.bind_output("after", *(after or self.device))
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0]


Tensor = Array | DeviceTensor


def lasting_zeros(
    count: int, shape: tuple[int, ...], dtype: np.dtype[Any], device: Device
) -> list[DeviceTensor]:
    """Each [slots, heads, capacity, head]. They share an arena of their own, which goes when they do."""
    # The runtime's common arena doubles as it grows, and so would take the memory that steps need.
    owner = _open(_CLEAR, "float", device, arena_extend_strategy="kSameAsRequested")
    values = [owner.create_ortvalue_from_shape_and_type(shape, dtype.type, *device) for _ in range(count)]
    tensors = [DeviceTensor(value, device) for value in values]
    for tensor in tensors:
        tensor.clear()
    return tensors


def to_host(tensor: Tensor) -> Array:
    return tensor.numpy() if isinstance(tensor, DeviceTensor) else tensor


def take_rows(tensor: Tensor, index: Indices) -> Tensor:
    """[..., width] to [*index.shape, width], where `index` has two axes and ascends."""
    if tensor.shape[:-1] == index.shape:
        return tensor
    return tensor.take_rows(index) if isinstance(tensor, DeviceTensor) else _by_token(tensor)[index]


def write_rows(tensor: Tensor, offset: int, rows: Floats) -> None:
    if isinstance(tensor, DeviceTensor):
        tensor.write_rows(offset, rows)
    else:
        _by_token(tensor)[offset : offset + len(rows)] = rows


def _by_token(tensor: Array) -> Array:
    """[rows, tokens, width] as a [rows * tokens, width] view."""
    return tensor.reshape(-1, tensor.shape[-1])


def _open(graph: str, element: str, device: Device, **settings: str) -> ort.InferenceSession:
    import onnx.parser  # serving on the host starts faster without it

    model = onnx.parser.parse_model(_HEADER + graph.replace("TYPE", element))
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern = 1, False
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(device.kind != "cpu")))
    provider = f"{device.kind.upper()}ExecutionProvider", {"device_id": str(device.number)} | settings
    return ort.InferenceSession(model.SerializeToString(), options, [provider], enable_fallback=0)


_open_once = functools.cache(_open)
