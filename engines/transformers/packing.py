"""Gives a transformers model the linear layers of our own CPU path, which are about twice as fast."""

from typing import Any

from torch import nn

from sightserve.engines.torch.cpu_kernels import CpuKernels, PackedLinear


def can_pack(model: Any) -> bool:
    return model.device.type == "cpu" and CpuKernels.supports(model.dtype)


def pack(module: nn.Module) -> None:
    """A model that reads such a layer's weights by itself will then raise."""
    for name, child in module.named_children():
        if type(child) is nn.Linear:
            bias = None if child.bias is None else child.bias.detach()
            setattr(module, name, PackedLinear(child.weight.detach(), bias, None))
        else:
            pack(child)
