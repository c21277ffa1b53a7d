"""How the networks' heavy operations are carried out.

The networks are written against `Kernels`. Plain torch, oneDNN calls, compiled int8 and ONNX nodes are
all versions of it, so that a network is defined once for every device, precision and engine.
"""

from collections.abc import Callable
from enum import Enum, auto

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sightserve.engines.kv_memory import KVShape
from sightserve.engines.runner import FlatBatch, Row
from sightserve.engines.torch.attention import StepAttention
from sightserve.engines.torch.decoder_spec import DecoderSpec

# Given a layer's number and its packed queries, keys and values: rotate, update the KV cache and attend.
Attend = Callable[[int, Tensor], Tensor]

GATED_SILU = "gated_silu"  # the first half of the outputs gates the second


def _gated_silu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "gelu": F.gelu,
    "gelu_pytorch_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    GATED_SILU: _gated_silu,
}


class Role(Enum):
    """Where a linear layer stands, which decides how coarse it may be made."""

    TOWER = auto()
    TOWER_EDGE = auto()  # patches in, embeddings out
    DECODER = auto()
    HEAD = auto()


class Norm(nn.Module):
    """LayerNorm, or RMSNorm where there is no bias."""

    def __init__(self, weight: Tensor, bias: Tensor | None, eps: float) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight)
        self.bias = None if bias is None else nn.Buffer(bias)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return F.rms_norm(x, self.weight.shape, self.weight, self.eps)
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class Linear(nn.Module):
    """`activation(norm(x) @ weight.T + bias) + residual`, in one call so that a kernel may fuse it."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str | None) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight)
        self.bias = None if bias is None else nn.Buffer(bias)
        self.activation = activation
        self.norm: Norm | None = None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self.activate(self.multiply(self.normalise(x)))
        return y if residual is None else y + residual

    def normalise(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.norm else x

    def multiply(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def activate(self, y: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](y)


class Kernels:
    """Plain torch, on any device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype, copy=True)

    def linear(
        self,
        role: Role,
        weight: Tensor,
        bias: Tensor | None,
        activation: str | None = None,
        norm: Norm | None = None,
    ) -> nn.Module:
        layer = self.bare_linear(role, weight, bias, activation)
        layer.norm = norm
        return layer

    def bare_linear(self, role: Role, weight: Tensor, bias: Tensor | None, activation: str | None) -> Linear:
        return Linear(self.place(weight), None if bias is None else self.place(bias), activation)

    def fuse(self, network: nn.Module) -> nn.Module:
        """Marks a network that is nothing but linear layers and attention. Each of those must be in one."""
        return network

    def attend_to_all(self, qkv: Tensor, num_heads: int) -> Tensor:
        """Unmasked attention: [tiles, patches, 3 * width] -> [tiles, patches, width]."""
        q, k, v = qkv.unflatten(-1, (3, num_heads, -1)).permute(
            2, 0, 3, 1, 4
        )  # [tiles, heads, patches, head]
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

    def kv_shape(self, spec: DecoderSpec) -> KVShape:
        return KVShape(spec.num_layers, spec.num_kv_heads, spec.head_size, self.dtype.itemsize)

    def step_attention(
        self,
        spec: DecoderSpec,
        kv: list[Tensor],
        rope: tuple[Tensor, Tensor],
        rows: list[Row],
        batch: FlatBatch,
    ) -> Attend:
        return StepAttention(spec, kv, rope, rows, batch)
