"""How the networks' heavy operations are carried out.

The networks are written against `Kernels`. Plain torch, tuned oneDNN calls and ONNX nodes are all
versions of it, so that a network is defined once for every device, precision and engine.
"""

from collections.abc import Callable
from enum import Enum, auto

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "gelu": F.gelu,
    "gelu_pytorch_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


class Role(Enum):
    """Where a linear layer stands, which decides how coarse it may be made."""

    TOWER = auto()
    TOWER_EDGE = auto()  # patches in, embeddings out
    DECODER = auto()
    HEAD = auto()


class Linear(nn.Module):
    """`activation(x @ weight.T + bias) + residual`, in one call so that a kernel may fuse it."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str | None) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight)
        self.bias = None if bias is None else nn.Buffer(bias)
        self.activation = activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self.activate(self.multiply(x))
        return y if residual is None else y + residual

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
        return tensor.to(self.device, self.dtype)

    def linear(
        self, role: Role, weight: Tensor, bias: Tensor | None, activation: str | None = None
    ) -> Linear:
        return Linear(self.place(weight), None if bias is None else self.place(bias), activation)

    def attend_to_all(self, qkv: Tensor, num_heads: int) -> Tensor:
        """Unmasked attention: [tiles, patches, 3 * width] -> [tiles, patches, width]."""
        q, k, v = qkv.unflatten(-1, (3, num_heads, -1)).permute(
            2, 0, 3, 1, 4
        )  # [tiles, heads, patches, head]
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
