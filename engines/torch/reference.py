"""A model in fp32 whose decoder is read from the checkpoint one layer at a time, so that any model fits."""

import torch
from tqdm import trange

from sightserve.engines.families.base import Family
from sightserve.engines.runner import FlatBatch, Row, split_logits
from sightserve.engines.tiles import Floats, Tile
from sightserve.engines.torch.cpu_kernels import kernels_for
from sightserve.engines.torch.decoder import DecoderLayer, Embedding, Head
from sightserve.engines.torch.decoder_spec import DecoderSpec
from sightserve.engines.torch.kernels import Kernels
from sightserve.engines.torch.tower import Tower
from sightserve.engines.torch.weights import Weights


class Reference:
    def __init__(self, family: Family, kernels: Kernels | None = None) -> None:
        self._family, self._weights = family, Weights(family.folder)
        self._kernels = kernels or kernels_for(torch.float32)
        tower = family.tower()
        self._tower = tower and Tower(tower, self._weights, self._kernels)

    @torch.inference_mode()
    def encode(self, tiles: list[Tile]) -> list[Floats]:
        assert self._tower
        return [self._tower(torch.from_numpy(tile.pixel_values()))[0].numpy() for tile in tiles]

    @torch.inference_mode()
    def run(self, rows: list[Row]) -> dict[int, Floats]:
        """Whole sequences, in slots counted from zero. Nothing is remembered."""
        family, weights, kernels = self._family, self._weights, self._kernels
        spec, length = DecoderSpec.of(family.decoder_config()), max(row.end for row in rows)
        batch = FlatBatch.of(rows, spec.short_rope_limit)
        one_layers_kv = list(torch.zeros(2, len(rows), spec.num_kv_heads, length, spec.head_size))
        attend = kernels.step_attention(
            spec, one_layers_kv * spec.num_layers, spec.rope_tables(length), rows, batch
        )
        x = Embedding(family, weights, kernels).embed(torch.from_numpy(batch.token_ids), batch.media)
        for index in trange(spec.num_layers, desc="Running in fp32", unit="layer", mininterval=1):
            x = DecoderLayer(family.decoder_prefix, index, spec, weights, kernels)(x, attend)
        return split_logits(Head(family, spec, weights, kernels)(x[batch.logit_rows]).numpy(), rows)
