"""Linear layers in as few launches as they allow. In a short step each costs a few microseconds."""

from torch import Tensor
from triton import cdiv

from sightserve.engines.torch.cuda import programs
from sightserve.engines.torch.kernels import GATED_SILU, Kernels, Linear, Role

GATES_AT_ONCE = 1024


class DecoderLinear(Linear):
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]. The residual is added to where it lies."""
        if residual is None or self.bias is not None or self.activation:
            return super().forward(x, residual)
        return residual.addmm_(self.normalise(x), self.weight.T)

    def activate(self, y: Tensor) -> Tensor:
        if self.activation != GATED_SILU:
            return super().activate(y)
        width = y.shape[1] // 2
        gated = y.new_empty(len(y), width)
        programs.gated_silu[len(y), cdiv(width, GATES_AT_ONCE)](y, gated, WIDTH=width, AT_ONCE=GATES_AT_ONCE)
        return gated


class CudaKernels(Kernels):
    def bare_linear(self, role: Role, weight: Tensor, bias: Tensor | None, activation: str | None) -> Linear:
        kind = DecoderLinear if role is Role.DECODER else Linear
        return kind(self.place(weight), None if bias is None else self.place(bias), activation)
