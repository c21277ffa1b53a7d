"""A linear layer's weights, rounded and laid out for the kernels."""

import functools
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sightserve.engines.torch.int8 import linear
from sightserve.engines.torch.int8.vectors import LANES
from sightserve.engines.torch.kernels import GATED_SILU, Norm, Role
from sightserve.engines.torch.smoothing import InputProfile

# Smaller blocks are truer and slower. The decoder has the larger outliers, and waits for memory anyway.
BLOCKS = {Role.TOWER: 256, Role.TOWER_EDGE: 64, Role.DECODER: 64, Role.HEAD: 64}
# The slope and the cubic term with which `self_gated` is each activation.
CURVES: dict[str | None, tuple[float, float]] = {
    None: (0, 0),
    GATED_SILU: (1, 0),
    "quick_gelu": (1.702, 0),
    "gelu_pytorch_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)),
}
CURVES["gelu"] = CURVES["gelu_pytorch_tanh"]  # within 0.0005
_UNMIX = functools.reduce(torch.kron, [torch.tensor([[1, 1], [1, -1]]) / 2] * int(math.log2(linear.MIXED)))
PIECE_SIZE = 1 << 18
ARENA_BYTES, ALIGNMENT = 256 << 20, 64


def padded(size: int, unit: int = linear.MIXED) -> int:
    return size + -size % unit


class Arena:
    """Small tensors laid end to end in large allocations, for which NumPy asks Linux for huge pages."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            memory = torch.from_numpy(np.empty(max(size, ARENA_BYTES) + ALIGNMENT, np.uint8))
            self._free = memory[-memory.data_ptr() % ALIGNMENT :]
        own, self._free = self._free[:size], self._free[padded(size, ALIGNMENT) :]
        return own.view(dtype).view(shape)

    def hold(self, tensor: Tensor) -> Tensor:
        return self.take(tensor.dtype, *tensor.shape).copy_(tensor)


class PackedWeights:
    def __init__(
        self,
        role: Role,
        bits: int,
        weight: Tensor,
        bias: Tensor | None,
        activation: str | None,
        norm: Norm | None,
        inputs: InputProfile,
        arena: Arena,
    ) -> None:
        num_parts = 2 if activation == GATED_SILU else 1
        self.num_outputs, num_inputs = len(weight) // num_parts, weight.shape[1]
        width, block = padded(num_inputs), math.gcd(padded(num_inputs), BLOCKS[role])

        def in_panels(rows: Tensor) -> Tensor:
            """[outputs, n] -> [panels, parts, LANES / parts, n]. A gated panel is half gates, half gated."""
            rows = _widened(rows.reshape(num_parts, self.num_outputs, -1), axis=1)
            return torch.unflatten(rows, 1, (-1, LANES // num_parts)).transpose(0, 1)

        # With the signs scrambled, no common pattern of inputs can pile up in one mixed channel.
        signs = 1 - 2 * torch.randint(2, [num_inputs], generator=torch.Generator().manual_seed(0))
        smoothing, panels = inputs.smoothing_by_energy(weight) * signs, in_panels(weight)
        words = arena.take(torch.int32, len(panels), width // block, block * bits // 32 + 1, LANES)
        biases = arena.hold(in_panels(torch.zeros(len(weight)) if bias is None else bias.float()).flatten(1))
        # A few panels at a time, so that the passes over them stay in cache.
        for start in range(0, len(panels), step := max(PIECE_SIZE // (LANES * width), 1)):
            piece = panels[start : start + step].float().flatten(1, 2)  # [panels, LANES, inputs]
            biases[start : start + step] += piece @ inputs.means
            mixed = _widened(piece * smoothing).reshape(-1, linear.MIXED) @ _UNMIX
            words[start : start + step] = _rounded(mixed.view(len(piece), LANES, -1, block), bits).permute(
                0, 2, 3, 1
            )

        gain, shift = (norm.weight, norm.bias) if norm else (torch.ones(1), None)
        self._tensors = {
            "weights": words,
            "bias": biases,
            "gain": arena.hold(_widened(gain / smoothing)),
            "shift": arena.hold(_widened(((0 if shift is None else shift) - inputs.means) / smoothing)),
        }
        slope, cubic = CURVES[activation]
        self.fields: dict[str, Any] = {name: tensor.data_ptr() for name, tensor in self._tensors.items()} | {
            "num_inputs": num_inputs,
            "bits": bits,
            "block": block,
            "num_panels": len(panels),
            "norm": linear.NO_NORM if not norm else linear.RMS_NORM if shift is None else linear.LAYER_NORM,
            "eps": norm.eps if norm else 0,
            "is_gated": num_parts == 2,
            "slope": slope,
            "cubic": cubic,
        }


def _widened(tensor: Tensor, axis: int = -1) -> Tensor:
    missing = padded(tensor.shape[axis]) - tensor.shape[axis]
    return F.pad(tensor.movedim(axis, -1), (0, missing)).movedim(-1, axis) if missing else tensor


def _rounded(blocks: Tensor, bits: int) -> Tensor:
    """[..., block] -> [..., words]: the levels, and then their scale."""
    zero, highest, lowest = 1 << (bits - 1), blocks.amax(-1, True), blocks.amin(-1, True)
    # The largest magnitude maps to the lowest level, which has no positive counterpart.
    scales = torch.where(highest > -lowest, highest, lowest.clamp(max=-1e-20)) / -zero
    levels = blocks.div_(scales).add_(zero + 0.5).clamp_(0, 2 * zero - 1).to(torch.uint8).view(torch.int32)
    if bits == 4:
        levels = levels[..., ::2] | levels[..., 1::2] << 4
    return torch.cat([levels, scales.view(torch.int32)], dim=-1)
