"""A checkpoint's networks, loaded."""

import torch

from sightserve.engines.arrays import Arrays
from sightserve.engines.families.base import Family
from sightserve.engines.runner import CHEAP_TOKENS, Limits, Traits
from sightserve.engines.torch.decoder import Embedding, Head, Transformer
from sightserve.engines.torch.decoder_spec import DecoderSpec
from sightserve.engines.torch.kernels import Kernels
from sightserve.engines.torch.tower import Tower
from sightserve.engines.torch.weights import Weights

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def cheap_tokens(precision: str) -> int:
    """In 16 bits a longer step rounds so differently that drafts would change answers."""
    return 0 if precision in ("bf16", "fp16") else CHEAP_TOKENS


class Networks:
    def __init__(self, family: Family, spec: DecoderSpec, kernels: Kernels) -> None:
        self.spec = spec
        weights, tower = Weights(family.folder), family.tower()
        with weights.progress("Loading weights"):
            self.tower = Tower(tower, weights, kernels) if tower else None
            self.embedding = Embedding(family, weights, kernels)
            self.transformer = kernels.fuse(Transformer(family, spec, weights, kernels))
            self.head = kernels.fuse(Head(family, spec, weights, kernels))

    def traits(self, precision: str, limits: Limits, arrays: Arrays) -> Traits:
        return Traits(
            f"torch-{precision}",
            self.spec.vocab_size,
            self.spec.hidden_size,
            limits,
            self.spec.short_rope_limit,
            cheap_tokens=cheap_tokens(precision),
            arrays=arrays,
            uses_gpu=self.embedding.table.is_cuda,
        )
