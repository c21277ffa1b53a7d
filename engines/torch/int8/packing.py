"""A linear layer's weights, rounded to int8 and laid out for the kernels."""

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
ARENA_BYTES, ALIGNMENT = 256 << 20, 64


def padded(size: int, unit: int = linear.MIXED) -> int:
    return size + -size % unit


class Arena:
    """Small tensors laid end to end in large allocations, for which NumPy asks Linux for huge pages."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def hold(self, tensor: Tensor) -> Tensor:
        size = padded(tensor.nbytes, ALIGNMENT)
        if size > len(self._free):
            memory = torch.from_numpy(np.empty(max(size, ARENA_BYTES) + ALIGNMENT, np.uint8))
            self._free = memory[-memory.data_ptr() % ALIGNMENT :]
        own, self._free = self._free[: tensor.nbytes], self._free[size:]
        return own.view(tensor.dtype).view(tensor.shape).copy_(tensor)


class PackedWeights:
    def __init__(
        self,
        role: Role,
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
            """[outputs, n] -> [panels, LANES, n]. A gated panel is half gates, and half what they gate."""
            rows = rows.reshape(num_parts, self.num_outputs, -1)
            if missing := padded(self.num_outputs) - self.num_outputs:
                rows = F.pad(rows, (0, 0, 0, missing))
            return torch.unflatten(rows, 1, (-1, LANES // num_parts)).transpose(0, 1).flatten(1, 2)

        def widened(channels: Tensor) -> Tensor:
            return F.pad(channels, (0, width - num_inputs)) if width > num_inputs else channels

        weight = weight.float()
        # With the signs scrambled, no common pattern of inputs can pile up in one mixed channel.
        signs = 1 - 2 * torch.randint(2, [num_inputs], generator=torch.Generator().manual_seed(0))
        smoothing = inputs.smoothing_by_energy(weight) * signs
        smoothed = in_panels(widened(weight)) * widened(smoothing)
        blocks = (smoothed.view(-1, linear.MIXED) @ _UNMIX).view(len(smoothed), LANES, -1, block)
        scales = torch.maximum(blocks.amax(3, True), -blocks.amin(3, True)).clamp_(min=1e-20) / 127
        levels = blocks.div_(scales).add_(linear.WEIGHT_ZERO + 0.5).to(torch.uint8)
        gain, shift = (norm.weight, norm.bias) if norm else (torch.ones(1), None)
        tensors = {
            "weights": torch.cat([levels.view(torch.int32), scales.view(torch.int32)], 3).permute(0, 2, 3, 1),
            "bias": in_panels((weight @ inputs.means + (0 if bias is None else bias.float()))[:, None]),
            "gain": widened(gain / smoothing),
            "shift": widened(((0 if shift is None else shift) - inputs.means) / smoothing),
        }
        self._tensors = {name: arena.hold(tensor) for name, tensor in tensors.items()}
        slope, cubic = CURVES[activation]
        self.fields: dict[str, Any] = {name: tensor.data_ptr() for name, tensor in self._tensors.items()} | {
            "num_inputs": num_inputs,
            "block": block,
            "num_panels": len(levels),
            "norm": linear.NO_NORM if not norm else linear.RMS_NORM if shift is None else linear.LAYER_NORM,
            "eps": norm.eps if norm else 0,
            "is_gated": num_parts == 2,
            "slope": slope,
            "cubic": cubic,
        }
