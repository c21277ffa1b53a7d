"""The language network of the Llama and Phi-3 families, in the three parts that export as stages."""

from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sightserve.engines.families.base import Family
from sightserve.engines.tiles import Floats
from sightserve.engines.torch.decoder_spec import DecoderSpec
from sightserve.engines.torch.kernels import GATED_SILU, Attend, Kernels, Norm, Role
from sightserve.engines.torch.weights import Weights


def _rms_norm(name: str, spec: DecoderSpec, weights: Weights, kernels: Kernels) -> Norm:
    return Norm(kernels.place(weights[f"{name}.weight"]), None, spec.norm_eps)


class DecoderLayer(nn.Module):
    def __init__(
        self, prefix: str, index: int, spec: DecoderSpec, weights: Weights, kernels: Kernels
    ) -> None:
        super().__init__()
        self.index, name = index, f"{prefix}.layers.{index}"

        def stacked(block: str, whole: str, *parts: str) -> tuple[Tensor, Tensor | None]:
            # Phi stores as one tensor what Llama stores in parts.
            stored = parts if parts and f"{name}.{block}.{whole}_proj.weight" not in weights else [whole]
            return weights.linear(*(f"{name}.{block}.{x}_proj" for x in stored))

        first, second = (
            _rms_norm(f"{name}.{x}_layernorm", spec, weights, kernels) for x in ("input", "post_attention")
        )
        self.qkv = kernels.linear(Role.DECODER, *stacked("self_attn", "qkv", "q", "k", "v"), norm=first)
        self.out = kernels.linear(Role.DECODER, *stacked("self_attn", "o"))
        self.up = kernels.linear(Role.DECODER, *stacked("mlp", "gate_up", "gate", "up"), GATED_SILU, second)
        self.down = kernels.linear(Role.DECODER, *stacked("mlp", "down"))

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        x = self.out(attend(self.index, self.qkv(x)), residual=x)
        return cast(Tensor, self.down(self.up(x), residual=x))


class Embedding(nn.Module):
    def __init__(self, family: Family, weights: Weights, kernels: Kernels) -> None:
        super().__init__()
        # Left in the checkpoint's type: widening a few rows costs less than storing all of them wide.
        self.table = nn.Buffer(
            weights[f"{family.decoder_prefix}.embed_tokens.weight"].to(kernels.device, copy=True)
        )
        self.dtype = kernels.dtype

    def forward(self, input_ids: Tensor) -> Tensor:
        return F.embedding(input_ids, self.table).to(self.dtype)

    def embed(
        self,
        token_ids: Tensor,
        media: list[tuple[int, Floats]],
        put: Callable[[Floats], Tensor] = torch.from_numpy,
    ) -> Tensor:
        """[tokens] -> [tokens, hidden]. `put` takes a picture's rows to the table's device."""
        x = self.forward(token_ids)
        for offset, embeddings in media:
            x[offset : offset + len(embeddings)] = put(embeddings)
        return x


class Transformer(nn.Module):
    def __init__(self, family: Family, spec: DecoderSpec, weights: Weights, kernels: Kernels) -> None:
        super().__init__()
        prefix = family.decoder_prefix
        self.layers = nn.ModuleList(
            DecoderLayer(prefix, i, spec, weights, kernels) for i in range(spec.num_layers)
        )

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        """[..., tokens, hidden], in and out."""
        for layer in self.layers:
            x = layer(x, attend)
        return x


class Head(nn.Module):
    def __init__(self, family: Family, spec: DecoderSpec, weights: Weights, kernels: Kernels) -> None:
        super().__init__()
        prefix = family.decoder_prefix
        is_tied = f"{family.head_name}.weight" not in weights and family.config.get(
            "tie_word_embeddings", True
        )
        weight, bias = weights.linear(f"{prefix}.embed_tokens" if is_tied else family.head_name)
        norm = _rms_norm(f"{prefix}.norm", spec, weights, kernels)
        self.project = kernels.linear(Role.HEAD, weight, bias, norm=norm)

    def forward(self, x: Tensor) -> Tensor:
        return cast(Tensor, self.project(x))
