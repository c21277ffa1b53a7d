"""Runs a checkpoint in torch."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sightserve.engines.errors import StartupError
from sightserve.engines.families.base import Family
from sightserve.engines.kv_memory import DeviceMemory, HostKV, KVShape, plan_limits
from sightserve.engines.options import EngineOptions
from sightserve.engines.runner import CHEAP_TOKENS, FlatBatch, Row, Traits, split_logits
from sightserve.engines.tiles import Floats, Tile
from sightserve.engines.torch.cpu_kernels import kernels_for
from sightserve.engines.torch.decoder import Embedding, Head, Transformer
from sightserve.engines.torch.decoder_spec import DecoderSpec
from sightserve.engines.torch.kernels import Kernels
from sightserve.engines.torch.smoothing import load_profiles
from sightserve.engines.torch.tower import Tower
from sightserve.engines.torch.weights import Weights

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class TorchRunner:
    def __init__(self, family: Family, options: EngineOptions, calibration: Path | None = None) -> None:
        """The options name a precision. An integer one needs the folder that `write_profiles` filled."""
        device, precision = choose_device(options), options.precision
        self._kernels = kernels = _choose_kernels(options, device, calibration)
        self._spec = spec = DecoderSpec.of(family.decoder_config())
        shape, on_host = kernels.kv_shape(spec), device.type == "cpu"
        memory = None if on_host else DeviceMemory(3 << 30, is_paged=False)
        limits = plan_limits(options, shape, spec.context_length, spec.hidden_size, memory)
        self.traits = Traits(
            f"torch-{precision}",
            spec.vocab_size,
            spec.hidden_size,
            limits,
            spec.short_rope_limit,
            # In bf16 a longer step rounds so differently that drafts would change answers.
            cheap_tokens=0 if precision == "bf16" else CHEAP_TOKENS,
        )

        weights, tower = Weights(family.folder), family.tower()
        with weights.progress("Loading weights"):
            self._tower = tower and Tower(tower, weights, kernels)
            self._embedding = Embedding(family, weights, kernels)
            self._transformer = kernels.fuse(Transformer(family, spec, weights, kernels))
            self._head = kernels.fuse(Head(family, spec, weights, kernels))
        cos, sin = spec.rope_tables(limits.context_length)
        self._rope = cos.to(device), sin.to(device)

        self._kv: HostKV | DeviceKV
        if on_host:
            # NumPy has no bfloat16, so the memory is declared as integers of the same width.
            self._kv = HostKV(shape, limits.num_slots, limits.context_length, f"i{shape.item_size}")
        else:
            self._kv = DeviceKV(shape, limits.num_slots, limits.context_length, kernels)
        dtype = torch.bfloat16 if shape.item_size == 2 else torch.float32
        self._kv_tensors = [torch.as_tensor(tensor).view(dtype) for tensor in self._kv.tensors]

    @torch.inference_mode()
    def encode(self, tiles: list[Tile]) -> list[Floats]:
        assert self._tower
        pixel_values = torch.from_numpy(np.concatenate([tile.pixel_values() for tile in tiles]))
        return [
            _to_host(rows) for rows in self._tower(pixel_values.to(self._kernels.device, self._kernels.dtype))
        ]

    @torch.inference_mode()
    def run(self, rows: list[Row]) -> dict[int, Floats]:
        rows = sorted(rows, key=lambda row: row.slot)
        batch = FlatBatch.of(rows, self.traits.short_rope_limit)
        x = self._embedding.embed(batch)  # [tokens, hidden]
        x = self._transformer(
            x, self._kernels.step_attention(self._spec, self._kv_tensors, self._rope, rows, batch)
        )
        wanted = x if len(batch.logit_rows) == len(x) else x[batch.logit_rows]
        return split_logits(_to_host(self._head(wanted) if len(wanted) else wanted), rows)

    @torch.inference_mode()
    def keep(self, slot: int, source: int, length: int) -> None:
        self._kv.keep(slot, source, length)


class DeviceKV:
    def __init__(self, shape: KVShape, num_slots: int, capacity: int, kernels: Kernels) -> None:
        sizes = (2 * shape.num_layers, num_slots, shape.num_heads, capacity, shape.head_size)
        self.tensors = torch.zeros(sizes, dtype=kernels.dtype, device=kernels.device)

    def keep(self, slot: int, source: int, length: int) -> None:
        if source != slot:
            self.tensors[:, slot, :, :length] = self.tensors[:, source, :, :length]


def _to_host(tensor: Tensor) -> Floats:
    return tensor.to("cpu", torch.float32).numpy()


def choose_device(options: EngineOptions) -> torch.device:
    has_cuda = options.device != "cpu" and torch.cuda.is_available()
    if options.device == "cuda" and not has_cuda:
        raise StartupError(
            "--device cuda was asked for, but torch finds no CUDA device: "
            "check the NVIDIA driver and that torch is a CUDA build, or use --device cpu."
        )
    return torch.device("cuda" if has_cuda else "cpu")


def _choose_kernels(options: EngineOptions, device: torch.device, calibration: Path | None) -> Kernels:
    precision = options.precision
    if device.type == "cuda":
        # cuDNN's attention builds a plan for each new length, and every step has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if precision in DTYPES:
        return kernels_for(DTYPES[precision], device)
    if device.type != "cpu":
        raise StartupError(
            f"The torch engine runs {precision} on the CPU only. Use --device cpu, or --engine onnx."
        )
    # By itself Numba would keep compiled code beside the source, which may be read-only.
    os.environ.setdefault("NUMBA_CACHE_DIR", str(options.data_dir.expanduser() / "kernels"))
    from sightserve.engines.torch.int8.kernels import Int8Kernels  # only this path needs Numba

    assert calibration
    return Int8Kernels(load_profiles(calibration), decoder_bits=4 if precision == "int4" else 8)
