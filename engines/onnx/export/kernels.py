"""Kernels that stand for ONNX Runtime's fused and quantised operators. They can be traced, not run."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sightserve.engines.onnx.manifest import Activations, ExportPrecision
from sightserve.engines.torch.kernels import Kernels, Linear, Norm, Role
from sightserve.engines.torch.smoothing import InputProfile

BLOCK_SIZE = 32  # 64 is no faster for one stream, and strays half as far again from fp32
# The decoder's residual stream reaches 26,000 in SmolLM2, and fp16 ends at 65,504. Only RMS norms read the
# stream, and they undo any scale, so in fp16 it is carried this much smaller at no cost.
FP16_STREAM_SCALE = 1 / 16


def node(
    name: str,
    inputs: Sequence[Tensor | None],
    shape: Sequence[Any],
    dtype: torch.dtype,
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
            return node("com.microsoft::FastGelu", [y], y.shape, y.dtype)
        if self.activation == "quick_gelu":
            return node("com.microsoft::QuickGelu", [y], y.shape, y.dtype, alpha=1.702)
        return super().activate(y)


class SmoothedLinear(FloatLinear):
    """The base of the quantised layers."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, activation: str | None, inputs: InputProfile
    ) -> None:
        smoothing = inputs.smoothing_by_peaks(weight)
        levels, scales = self.quantise(weight * smoothing)
        super().__init__(levels, bias, activation)
        self.scales = nn.Buffer(scales)
        self.damping = nn.Buffer(1 / smoothing)

    def multiply(self, x: Tensor) -> Tensor:
        return self.add_bias(self.multiply_quantised(x * self.damping, [*x.shape[:-1], len(self.scales)]))

    @abstractmethod
    def quantise(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """[out, in] to integer levels, and scales whose first axis is `out`."""

    @abstractmethod
    def multiply_quantised(self, x: Tensor, shape: list[int]) -> Tensor: ...


class BlockLinear(SmoothedLinear):
    """A scale for each block of weights. In fp32 the runtime rounds activations in blocks too."""

    bits = 8

    def quantise(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        blocks = F.pad(weight, (0, -weight.shape[1] % BLOCK_SIZE)).unflatten(1, (-1, BLOCK_SIZE))
        # The largest magnitude maps to the lowest level, which has no positive counterpart.
        zero = 1 << (self.bits - 1)
        scales = blocks.gather(2, blocks.abs().argmax(2, keepdim=True)) / -zero
        levels = (blocks / scales).nan_to_num_().round_().add_(zero).clamp_(0, 2 * zero - 1).to(torch.uint8)
        return levels if self.bits == 8 else levels[..., ::2] | levels[..., 1::2] << 4, scales.squeeze(2)

    def multiply_quantised(self, x: Tensor, shape: list[int]) -> Tensor:
        return node(
            "com.microsoft::MatMulNBits",
            [x, self.weight, self.scales],
            shape,
            x.dtype,
            K=len(self.damping),
            N=len(self.scales),
            bits=self.bits,
            block_size=BLOCK_SIZE,
            accuracy_level=4 if x.dtype == torch.float32 else 0,  # 4: activations in int8
        )


class Int4BlockLinear(BlockLinear):
    bits = 4


class RowLinear(SmoothedLinear):
    """int8 with one scale for each token and each output: far faster than blocks on a tile's many rows."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, activation: str | None, inputs: InputProfile
    ) -> None:
        super().__init__(weight, bias, activation, inputs)
        self.num_negative = 64 if inputs.is_mostly_positive else 128  # of the 256 levels
        self.zero = nn.Buffer(torch.tensor(self.num_negative, dtype=torch.uint8))
        self.one = nn.Buffer(torch.tensor(1.0))

    def quantise(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        scales = weight.abs().amax(1).clamp(min=1e-12) / 127
        return (weight.T / scales).round().to(torch.int8).contiguous(), scales

    def multiply_quantised(self, x: Tensor, shape: list[int]) -> Tensor:
        highest, lowest = x.amax(-1, keepdim=True), x.amin(-1, keepdim=True)
        step = torch.maximum(highest / (255 - self.num_negative), lowest / -self.num_negative).clamp(
            min=1e-12
        )
        levels = node("QuantizeLinear", [x / step, self.one, self.zero], x.shape, torch.uint8)
        inputs = [levels, self.weight, self.one, self.scales, self.zero]
        return node("com.microsoft::MatMulIntegerToFloat", inputs, shape, x.dtype) * step


class Convert(nn.Module):
    """At a stage's edge. Pixels, embeddings and logits are fp32 outside it, whatever it computes in."""

    def __init__(self, dtype: torch.dtype, scale: float = 1) -> None:
        super().__init__()
        self.dtype, self.scale = dtype, scale

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.scale == 1 else x * self.scale
        return x if x.dtype == self.dtype else x.to(self.dtype)


class OnnxKernels(Kernels):
    def __init__(
        self, precision: ExportPrecision, activations: Activations, profiles: Sequence[InputProfile]
    ) -> None:
        """`profiles` has an entry for each linear layer in the order of building, or none for floats."""
        self._is_fp16 = activations == "fp16"
        super().__init__(torch.float16 if self._is_fp16 else torch.float32, torch.device("cpu"))
        self.stream_scale = FP16_STREAM_SCALE if self._is_fp16 else 1
        self._precision = precision
        self._profiles = iter(profiles)

    def linear(
        self,
        role: Role,
        weight: Tensor,
        bias: Tensor | None,
        activation: str | None = None,
        norm: Norm | None = None,
    ) -> nn.Module:
        weight, bias, scale = weight.float(), None if bias is None else bias.float(), self.stream_scale
        if self._is_fp16 and role in (Role.DECODER, Role.HEAD):
            if norm:  # it reads the stream
                norm.eps *= scale**2
            else:  # it adds to it
                weight, bias = weight * scale, None if bias is None else bias * scale
        return super().linear(role, weight, bias, activation, norm).to(self.dtype)

    def bare_linear(self, role: Role, weight: Tensor, bias: Tensor | None, activation: str | None) -> Linear:
        inputs = next(self._profiles, None)
        # CUDA has no kernel for a `RowLinear`.
        if inputs is None or role == Role.TOWER_EDGE or (role == Role.TOWER and self._is_fp16):
            return FloatLinear(weight.T.contiguous(), bias, activation)
        if role == Role.TOWER:
            return RowLinear(weight, bias, activation, inputs)
        is_int4 = self._precision == "int4" and role == Role.DECODER
        return (Int4BlockLinear if is_int4 else BlockLinear)(weight, bias, activation, inputs)

    def attend_to_all(self, qkv: Tensor, num_heads: int) -> Tensor:
        q, k, v = qkv.chunk(3, dim=-1)
        return node("com.microsoft::MultiHeadAttention", [q, k, v], q.shape, q.dtype, num_heads=num_heads)
