"""Kernels that stand for ONNX Runtime's fused and quantised operators. They can be traced, not run."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sightserve.engines.onnx.manifest import ExportPrecision
from sightserve.engines.torch.kernels import Kernels, Linear, Role

SMOOTHING = 0.5  # the share of an outlier channel's size that moves from the activations into the weights


def node(
    name: str,
    inputs: Sequence[Tensor | None],
    shape: Sequence[Any],
    dtype: torch.dtype = torch.float32,
    **attributes: Any,
) -> Tensor:
    version = 1 if "::" in name else None
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=dtype, shape=shape, version=version)


class FloatLinear(Linear):
    """Its weight is stored as [in, out], so that the graph has nothing to transpose."""

    def multiply(self, x: Tensor) -> Tensor:
        return self.add_bias(x @ self.weight)

    def add_bias(self, y: Tensor) -> Tensor:
        return y if self.bias is None else y + self.bias

    def activate(self, y: Tensor) -> Tensor:
        if self.activation == "gelu_pytorch_tanh":
            return node("com.microsoft::FastGelu", [y], y.shape)
        if self.activation == "quick_gelu":
            return node("com.microsoft::QuickGelu", [y], y.shape, alpha=1.702)
        return super().activate(y)


class BlockLinear(FloatLinear):
    """Weights in blocks with a scale each. The runtime rounds activations likewise, a row at a time."""

    def __init__(self, weight: Tensor, bias: Tensor | None, bits: int) -> None:
        self.sizes: dict[str, Any] = {
            "N": weight.shape[0],
            "K": weight.shape[1],
            "bits": bits,
            "block_size": 8 * bits,
        }
        blocks = F.pad(weight, (0, -weight.shape[1] % (8 * bits))).unflatten(1, (-1, 8 * bits))
        # The largest magnitude maps to the lowest level, which has no positive counterpart.
        zero = 1 << (bits - 1)
        scales = blocks.gather(2, blocks.abs().argmax(2, keepdim=True)) / -zero
        levels = (blocks / scales).nan_to_num_().round_().add_(zero).clamp_(0, 2 * zero - 1).to(torch.uint8)
        super().__init__(levels if bits == 8 else levels[..., ::2] | levels[..., 1::2] << 4, bias, None)
        self.scales = nn.Buffer(scales.squeeze(2))

    def multiply(self, x: Tensor) -> Tensor:
        shape = [*x.shape[:-1], self.sizes["N"]]
        return self.add_bias(
            node(
                "com.microsoft::MatMulNBits",
                [x, self.weight, self.scales],
                shape,
                accuracy_level=4,
                **self.sizes,
            )
        )


class SmoothedLinear(FloatLinear):
    """int8 with a scale for each token and each output: twice as fast as blocks on a tile's many rows.

    A few input channels are far larger than the rest and would take up the whole range, so they are scaled
    down, and their weights up (SmoothQuant).
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, activation: str | None, input_peaks: Tensor
    ) -> None:
        weight_peaks = weight.abs().amax(0).clamp(min=1e-5)
        smoothing = input_peaks.clamp(min=1e-5) ** SMOOTHING / weight_peaks ** (1 - SMOOTHING)
        weight = (weight * smoothing).T  # [in, out]
        scales = weight.abs().amax(0).clamp(min=1e-12) / 127
        super().__init__((weight / scales).round().to(torch.int8).contiguous(), bias, activation)
        self.scales = nn.Buffer(scales)
        self.damping = nn.Buffer(1 / smoothing)
        self.one = nn.Buffer(torch.tensor(1.0))
        self.zero = nn.Buffer(torch.tensor(128, dtype=torch.uint8))

    def multiply(self, x: Tensor) -> Tensor:
        x = x * self.damping
        step = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True)).clamp(min=1e-12) / 127
        levels = node("QuantizeLinear", [x / step, self.one, self.zero], x.shape, torch.uint8)
        inputs = [levels, self.weight, self.one, self.scales, self.zero]
        return self.add_bias(
            node("com.microsoft::MatMulIntegerToFloat", inputs, [*x.shape[:-1], len(self.scales)]) * step
        )


class OnnxKernels(Kernels):
    def __init__(self, precision: ExportPrecision, input_peaks: Sequence[Tensor] = ()) -> None:
        """`input_peaks` has an entry for each of the tower's layers, in the order they are built."""
        super().__init__(torch.float32, torch.device("cpu"))
        self._precision = precision
        self._input_peaks = iter(input_peaks)

    def linear(
        self, role: Role, weight: Tensor, bias: Tensor | None, activation: str | None = None
    ) -> Linear:
        weight, bias = weight.float(), None if bias is None else bias.float()
        if self._precision == "fp32" or role == Role.TOWER_EDGE:
            return FloatLinear(weight.T.contiguous(), bias, activation)
        if role == Role.TOWER:
            return SmoothedLinear(weight, bias, activation, next(self._input_peaks))
        return BlockLinear(weight, bias, bits=4 if self._precision == "int4" and role == Role.DECODER else 8)

    def attend_to_all(self, qkv: Tensor, num_heads: int) -> Tensor:
        q, k, v = qkv.chunk(3, dim=-1)
        return node("com.microsoft::MultiHeadAttention", [q, k, v], q.shape, num_heads=num_heads)
