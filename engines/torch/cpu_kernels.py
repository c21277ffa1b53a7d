"""The tuned CPU path: oneDNN with weights packed ahead of time."""

import itertools
from typing import cast

import torch
from torch import Tensor

from sightserve.engines.torch.kernels import Kernels, Linear, Role

# oneDNN's name, arguments and algorithm for each activation.
_FUSED: dict[str | None, tuple[str, list[float], str]] = {
    None: ("none", [], ""),
    "gelu": ("gelu", [], "none"),
    "gelu_pytorch_tanh": ("gelu", [], "tanh"),
}


class PackedLinear(Linear):
    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str | None) -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight, 256), bias, activation)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        multiply, x = torch.ops.mkldnn._linear_pointwise, self.normalise(x)
        if residual is not None and self.activation is None:
            return cast(Tensor, multiply.binary(x, residual, self.weight, self.bias, "add"))
        y: Tensor = multiply.default(x, self.weight, self.bias, *_FUSED.get(self.activation, _FUSED[None]))
        if self.activation not in _FUSED:
            y = self.activate(y)
        return y if residual is None else y.add_(residual)


class CpuKernels(Kernels):
    @staticmethod
    def supports(dtype: torch.dtype) -> bool:
        has_onednn = (
            torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        )
        if has_onednn and dtype == torch.bfloat16:
            return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
        return has_onednn and dtype == torch.float32

    def bare_linear(self, role: Role, weight: Tensor, bias: Tensor | None, activation: str | None) -> Linear:
        return PackedLinear(weight.to(self.dtype), None if bias is None else self.place(bias), activation)

    def attend_to_all(self, qkv: Tensor, num_heads: int) -> Tensor:
        """Head by head, so that the scores stay in cache. In bf16 that halves the fused kernel's time."""
        if self.dtype == torch.float32:
            return super().attend_to_all(qkv, num_heads)
        tiles, patches, _ = qkv.shape
        parts = qkv.view(tiles, patches, 3, num_heads, -1)
        scale = parts.shape[-1] ** -0.5
        scores, mixed = qkv.new_empty(patches, patches), qkv.new_empty(tiles, patches, *parts.shape[3:])
        for tile, head in itertools.product(range(tiles), range(num_heads)):
            q, k, v = parts[tile, :, :, head].unbind(1)  # each [patches, head], read where it lies
            torch.addmm(scores, q, k.T, beta=0, alpha=scale, out=scores)
            torch.softmax(scores, -1, out=scores)
            torch.mm(scores, v, out=mixed[tile, :, head])
        return mixed.flatten(2)


def kernels_for(dtype: torch.dtype) -> Kernels:
    return (CpuKernels if CpuKernels.supports(dtype) else Kernels)(dtype, torch.device("cpu"))
