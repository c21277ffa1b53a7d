"""Runs a checkpoint in torch, on the CPU."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sightserve.engines.arrays import HOST
from sightserve.engines.families.base import Family
from sightserve.engines.kv_memory import HostKV, plan_limits
from sightserve.engines.options import EngineOptions
from sightserve.engines.runner import FlatBatch, Row, split_logits
from sightserve.engines.tiles import Floats, Tile
from sightserve.engines.torch.cpu_kernels import kernels_for
from sightserve.engines.torch.decoder_spec import DecoderSpec
from sightserve.engines.torch.kernels import Kernels
from sightserve.engines.torch.networks import DTYPES, Networks
from sightserve.engines.torch.smoothing import load_profiles


class TorchRunner:
    def __init__(self, family: Family, options: EngineOptions, calibration: Path | None = None) -> None:
        """The options name a precision. An integer one needs the folder that `write_profiles` filled."""
        self._kernels = kernels = _choose_kernels(options, calibration)
        spec = DecoderSpec.of(family.decoder_config())
        shape = kernels.kv_shape(spec)
        limits = plan_limits(options, shape.token_bytes, spec.context_length, spec.hidden_size, device=None)
        self._networks = Networks(family, spec, kernels)
        self.traits = self._networks.traits(options.precision, limits, HOST)
        self._rope = spec.rope_tables(limits.context_length)
        # NumPy has no bfloat16, so the memory is declared as integers of the same width.
        self._kv = HostKV(shape, limits.num_slots, limits.context_length, f"i{shape.item_size}")
        dtype = kernels.dtype if shape.item_size == kernels.dtype.itemsize else torch.bfloat16
        self._kv_tensors = [torch.as_tensor(tensor).view(dtype) for tensor in self._kv.tensors]

    @torch.inference_mode()
    def encode(self, tiles: list[Tile]) -> list[Floats]:
        assert self._networks.tower
        pixel_values = torch.from_numpy(np.concatenate([tile.pixel_values() for tile in tiles]))
        return [_floats(rows) for rows in self._networks.tower(pixel_values.to(self._kernels.dtype))]

    @torch.inference_mode()
    def run(self, rows: list[Row]) -> dict[int, Floats]:
        networks, rows = self._networks, sorted(rows, key=lambda row: row.slot)
        batch = FlatBatch.of(rows, self.traits.short_rope_limit)
        attend = self._kernels.step_attention(networks.spec, self._kv_tensors, self._rope, rows, batch)
        x = networks.embedding.embed(torch.from_numpy(batch.token_ids), batch.media)  # [tokens, hidden]
        x = networks.transformer(x, attend)
        wanted = x if len(batch.logit_rows) == len(x) else x[batch.logit_rows]
        return split_logits(_floats(networks.head(wanted) if len(wanted) else wanted), rows)

    def keep(self, slot: int, source: int, length: int) -> None:
        self._kv.keep(slot, source, length)


def _floats(tensor: Tensor) -> Floats:
    return tensor.float().numpy()


def _choose_kernels(options: EngineOptions, calibration: Path | None) -> Kernels:
    if options.precision in DTYPES:
        return kernels_for(DTYPES[options.precision])
    # By itself Numba would keep compiled code beside the source, which may be read-only.
    os.environ.setdefault("NUMBA_CACHE_DIR", str(options.kernels_dir))
    from sightserve.engines.torch.int8.kernels import Int8Kernels  # only this path needs Numba

    assert calibration
    return Int8Kernels(load_profiles(calibration), decoder_bits=4 if options.precision == "int4" else 8)
