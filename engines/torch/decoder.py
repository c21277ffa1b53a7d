"""The language network of the Llama and Phi-3 families, in the three parts that export as stages."""

from collections.abc import Callable
from typing import cast

import torch.nn.functional as F
from torch import Tensor, nn

from sightserve.engines.families.base import Family
from sightserve.engines.torch.decoder_spec import DecoderSpec
from sightserve.engines.torch.kernels import Kernels, Role
from sightserve.engines.torch.weights import Weights

# Given a layer's number and its packed queries, keys and values: rotate, update the KV cache and attend.
Attend = Callable[[int, Tensor], Tensor]


class RMSNorm(nn.Module):
    def __init__(self, name: str, eps: float, weights: Weights, kernels: Kernels) -> None:
        super().__init__()
        self.weight = nn.Buffer(kernels.place(weights[f"{name}.weight"]))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


class DecoderLayer(nn.Module):
    def __init__(
        self, prefix: str, index: int, spec: DecoderSpec, weights: Weights, kernels: Kernels
    ) -> None:
        super().__init__()
        self.index, name = index, f"{prefix}.layers.{index}"

        def linear(block: str, whole: str, *parts: str) -> nn.Module:
            # Phi stores as one tensor what Llama stores in parts.
            stored = parts if parts and f"{name}.{block}.{whole}_proj.weight" not in weights else [whole]
            return kernels.linear(
                Role.DECODER, *weights.linear(*(f"{name}.{block}.{x}_proj" for x in stored))
            )

        self.attention_norm = RMSNorm(f"{name}.input_layernorm", spec.norm_eps, weights, kernels)
        self.qkv = linear("self_attn", "qkv", "q", "k", "v")
        self.out = linear("self_attn", "o")
        self.mlp_norm = RMSNorm(f"{name}.post_attention_layernorm", spec.norm_eps, weights, kernels)
        self.gate_up = linear("mlp", "gate_up", "gate", "up")
        self.down = linear("mlp", "down")

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        x = self.out(attend(self.index, self.qkv(self.attention_norm(x))), residual=x)
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return cast(Tensor, self.down(F.silu(gate) * up, residual=x))


class Embedding(nn.Module):
    def __init__(self, family: Family, weights: Weights, kernels: Kernels) -> None:
        super().__init__()
        # Left in the checkpoint's type: widening a few rows costs less than storing all of them wide.
        self.table = nn.Buffer(weights[f"{family.decoder_prefix}.embed_tokens.weight"].to(kernels.device))
        self.dtype = kernels.dtype

    def forward(self, input_ids: Tensor) -> Tensor:
        return F.embedding(input_ids, self.table).to(self.dtype)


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
        is_tied = "lm_head.weight" not in weights and family.config.get("tie_word_embeddings", True)
        self.norm = RMSNorm(f"{prefix}.norm", spec.norm_eps, weights, kernels)
        self.project = kernels.linear(
            Role.HEAD, *weights.linear(f"{prefix}.embed_tokens" if is_tied else "lm_head")
        )

    def forward(self, x: Tensor) -> Tensor:
        return cast(Tensor, self.project(self.norm(x)))
