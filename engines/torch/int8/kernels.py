"""Kernels that record. A fused network runs once in Python, to be written down, and then as a `Program`."""

import functools
from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from sightserve.engines.kv_memory import KVShape
from sightserve.engines.runner import FlatBatch, Row
from sightserve.engines.tiles import Indices
from sightserve.engines.torch.decoder_spec import DecoderSpec
from sightserve.engines.torch.int8.attention import ATTENDING_TOKENS, Places
from sightserve.engines.torch.int8.packing import Arena, PackedWeights, padded
from sightserve.engines.torch.int8.program import Program
from sightserve.engines.torch.int8.vectors import LANES
from sightserve.engines.torch.kernels import Attend, Kernels, Norm, Role
from sightserve.engines.torch.smoothing import InputProfile


class Int8Kernels(Kernels):
    def __init__(self, profiles: Iterable[InputProfile], decoder_bits: int = 8) -> None:
        """`profiles` has an entry for each linear layer, in the order of building."""
        super().__init__(torch.float32, torch.device("cpu"))
        self.program: Program  # the one being recorded
        self._profiles = iter(profiles)
        self._decoder_bits = decoder_bits
        self._arena = Arena()

    def linear(
        self,
        role: Role,
        weight: Tensor,
        bias: Tensor | None,
        activation: str | None = None,
        norm: Norm | None = None,
    ) -> nn.Module:
        inputs, bits = next(self._profiles), self._decoder_bits if role == Role.DECODER else 8
        return _Linear(self, PackedWeights(role, bits, weight, bias, activation, norm, inputs, self._arena))

    def fuse(self, network: nn.Module) -> nn.Module:
        return _Fused(self, network)

    def attend_to_all(self, qkv: Tensor, num_heads: int) -> Tensor:
        size, capacity = qkv.shape[1] // 3 // num_heads, self.program.max_tokens
        width = num_heads * padded(size, LANES)
        keys, values = (self.program.buffer(use, width, torch.bfloat16) for use in ("keys", "values"))
        sizes = {"heads": num_heads, "kv_heads": num_heads, "head_size": size, "capacity": capacity}
        return self.program.add_attention(qkv, keys, values, window=capacity, is_causal=False, **sizes)

    def kv_shape(self, spec: DecoderSpec) -> KVShape:
        return KVShape(
            spec.num_layers, spec.num_kv_heads, padded(spec.head_size, LANES), 2, page_tokens=LANES
        )

    def step_attention(
        self,
        spec: DecoderSpec,
        kv: list[Tensor],
        rope: tuple[Tensor, Tensor],
        rows: list[Row],
        batch: FlatBatch,
    ) -> Attend:
        return _StepAttention(self, spec, kv, rope, batch)


class _Linear(nn.Module):
    def __init__(self, kernels: Int8Kernels, weights: PackedWeights) -> None:
        super().__init__()
        self._kernels, self._weights = kernels, weights

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._kernels.program.add_linear(self._weights, x, residual)


class _StepAttention:
    def __init__(
        self,
        kernels: Int8Kernels,
        spec: DecoderSpec,
        kv: list[Tensor],
        rope: tuple[Tensor, Tensor],
        batch: FlatBatch,
    ) -> None:
        self._kernels, self._spec, self._kv = kernels, spec, kv
        cos, sin = (table.numpy()[batch.rope_rows] for table in rope)
        self.places = Places(batch.slots, batch.positions, cos, sin, _runs(*batch.offsets, len(batch.slots)))

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        spec, (keys, values) = self._spec, self._kv[2 * layer : 2 * layer + 2]
        sizes = {"heads": spec.num_heads, "kv_heads": spec.num_kv_heads, "head_size": spec.head_size}
        window = spec.window or keys.shape[2]
        return self._kernels.program.add_attention(
            qkv, keys, values, capacity=keys.shape[2], window=window, is_causal=True, **sizes
        )


class _Fused(nn.Module):
    def __init__(self, kernels: Int8Kernels, network: nn.Module) -> None:
        super().__init__()
        self._kernels, self._network = kernels, network
        self._program: Program | None = None

    def forward(self, x: Tensor, *attend: _StepAttention) -> Tensor:
        """[tokens, width], or [tiles, patches, width]."""
        if x.ndim == 3:
            return torch.stack([self(tile) for tile in x])
        if not self._program or self._program.max_tokens < len(x):
            self._program = self._kernels.program = Program(padded(len(x), LANES), x.shape[1])
            self._program.output = self._network(self._program.input, *attend)
        return self._program.run(x, attend[0].places if attend else _one_tile(len(x))).clone()


@functools.cache
def _one_tile(num_tokens: int) -> Places:
    no_rope = np.empty((num_tokens, 0), np.float32)
    return Places(
        np.zeros(num_tokens, np.int64), np.arange(num_tokens), no_rope, no_rope, _runs(0, num_tokens)
    )


def _runs(*edges: int) -> Indices:
    """Cut the tokens between each two edges into runs that are one task each."""
    starts = [start for first, end in pairwise(edges) for start in range(first, end, ATTENDING_TOKENS)]
    return np.array([*starts, edges[-1]])
