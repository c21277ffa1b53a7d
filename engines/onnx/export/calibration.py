"""Measures what flows into each linear layer, so that quantising can spend its levels where they count."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from sightserve.engines.families.base import Family, TowerSpec
from sightserve.engines.onnx.export import samples
from sightserve.engines.prompt import Text
from sightserve.engines.runner import FlatBatch, Row
from sightserve.engines.tiles import Span
from sightserve.engines.torch.attention import StepAttention
from sightserve.engines.torch.decoder import Embedding, Head, Transformer
from sightserve.engines.torch.decoder_spec import DecoderSpec
from sightserve.engines.torch.kernels import Kernels, Linear, Role
from sightserve.engines.torch.tower import Tower
from sightserve.engines.torch.weights import Weights


class InputProfile(NamedTuple):
    sizes: Tensor  # [channels]
    is_mostly_positive: bool  # as after a GELU


def channel_sizes(rows: Tensor) -> Tensor:
    """The fourth-power mean of each column. It heeds peaks, but unlike the maximum is not ruled by one."""
    return rows.square().square().mean(0).pow(0.25).clamp(min=1e-5)


class _MeasuringLinear(Linear):
    """Keeps its weight in the checkpoint's type, so that a large model need not fit in memory as fp32."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str | None) -> None:
        super().__init__(weight, bias, activation)
        self.sizes: list[Tensor] = []
        self.is_mostly_positive = True

    def multiply(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)[1:]  # the first position is an attention sink, unlike any other
        self.sizes.append(channel_sizes(rows))
        self.is_mostly_positive &= bool(rows.min() > -0.2)
        return F.linear(x, self.weight.float(), None if self.bias is None else self.bias.float())


class _MeasuringKernels(Kernels):
    def __init__(self) -> None:
        super().__init__(torch.float32, torch.device("cpu"))
        self._layers: list[_MeasuringLinear] = []

    def linear(
        self, role: Role, weight: Tensor, bias: Tensor | None, activation: str | None = None
    ) -> Linear:
        self._layers.append(_MeasuringLinear(weight, bias, activation))
        return self._layers[-1]

    def profiles(self) -> list[InputProfile]:
        return [InputProfile(channel_sizes(torch.stack(x.sizes)), x.is_mostly_positive) for x in self._layers]


def profile_tower(family: Family, spec: TowerSpec, weights: Weights) -> list[InputProfile]:
    kernels = _MeasuringKernels()
    tower = Tower(spec, weights, kernels)
    for picture in tqdm(samples.pictures(), desc="Calibrating on pictures", unit="picture"):
        span = next(item for item in family.lay_out(picture, "low", by_tile=True) if isinstance(item, Span))
        tower(torch.from_numpy(span.tiles[0].pixel_values()))
    return kernels.profiles()


def profile_decoder(family: Family, spec: DecoderSpec, weights: Weights) -> list[InputProfile]:
    """The transformer's layers, then the head."""
    kernels = _MeasuringKernels()
    token_ids = family.vocabulary(spec.vocab_size).encode([Text(samples.TEXT)])
    rows = [Row(slot=0, start=0, token_ids=[*family.opening_ids, *token_ids], num_logits=0)]
    length, batch = rows[0].end, FlatBatch.of(rows, None)
    kv = list(torch.zeros(2 * spec.num_layers, 1, spec.num_kv_heads, length, spec.head_size))
    attention = StepAttention(spec, kv, spec.rope_tables(length), rows, batch)
    with weights.progress("Calibrating on text"):
        x = Embedding(family, weights, kernels)(torch.from_numpy(batch.token_ids))
        x = Transformer(family, spec, weights, kernels)(x, attention)
        Head(family, spec, weights, kernels)(x)
    return kernels.profiles()
