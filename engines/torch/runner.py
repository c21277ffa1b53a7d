"""Runs a checkpoint in torch."""

import numpy as np
import torch
from torch import Tensor

from sightserve.engines import processor
from sightserve.engines.errors import StartupError
from sightserve.engines.families.base import Family
from sightserve.engines.kv_memory import HostKV, KVShape, plan_limits
from sightserve.engines.options import EngineOptions
from sightserve.engines.runner import FlatBatch, Row, Traits, split_logits
from sightserve.engines.tiles import Floats, Tile
from sightserve.engines.torch.attention import StepAttention
from sightserve.engines.torch.cpu_kernels import kernels_for
from sightserve.engines.torch.decoder import Embedding, Head, Transformer
from sightserve.engines.torch.decoder_spec import DecoderSpec
from sightserve.engines.torch.kernels import Kernels
from sightserve.engines.torch.tower import Tower
from sightserve.engines.torch.weights import Weights

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class TorchRunner:
    def __init__(self, family: Family, options: EngineOptions) -> None:
        device = _choose_device(options)
        precision = _choose_precision(options, device)
        dtype, on_host = DTYPES[precision], device.type == "cpu"
        self._kernels = kernels = kernels_for(dtype, device)
        self._spec = spec = DecoderSpec.of(family.decoder_config())
        shape = KVShape(spec.num_layers, spec.num_kv_heads, spec.head_size, dtype.itemsize)
        limits = plan_limits(options, shape, spec.context_length, spec.hidden_size, on_host)
        self.traits = Traits(
            f"torch-{precision}", spec.vocab_size, spec.hidden_size, limits, spec.short_rope_limit
        )

        weights, tower = Weights(family.folder), family.tower()
        with weights.progress("Loading weights"):
            self._tower = tower and Tower(tower, weights, kernels)
            self._embedding = Embedding(family, weights, kernels)
            self._head = Head(family, spec, weights, kernels)
            self._transformer = Transformer(family, spec, weights, kernels)
        cos, sin = spec.rope_tables(limits.context_length)
        self._rope = cos.to(device), sin.to(device)

        self._kv: HostKV | DeviceKV
        if on_host:
            # NumPy has no bfloat16, so the memory is declared as integers of the same width.
            self._kv = HostKV(shape, limits.num_slots, limits.context_length, f"i{dtype.itemsize}")
        else:
            self._kv = DeviceKV(shape, limits.num_slots, limits.context_length, kernels)
        self._kv_tensors = [torch.as_tensor(tensor).view(dtype) for tensor in self._kv.tensors]

    @torch.inference_mode()
    def encode(self, tiles: list[Tile]) -> list[Floats]:
        assert self._tower
        pixel_values = torch.from_numpy(np.concatenate([tile.pixel_values() for tile in tiles]))
        return [_to_host(rows) for rows in self._tower(self._kernels.place(pixel_values))]

    @torch.inference_mode()
    def run(self, rows: list[Row]) -> dict[int, Floats]:
        rows = sorted(rows, key=lambda row: row.slot)
        batch = FlatBatch.of(rows, self.traits.short_rope_limit)
        x = self._embedding(torch.from_numpy(batch.token_ids).to(self._kernels.device))  # [tokens, hidden]
        for offset, embeddings in batch.media:
            x[offset : offset + len(embeddings)] = torch.from_numpy(embeddings)
        x = self._transformer(x, StepAttention(self._spec, self._kv_tensors, self._rope, rows, batch))
        wanted = x[batch.logit_rows]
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


def _choose_device(options: EngineOptions) -> torch.device:
    has_cuda = options.device != "cpu" and torch.cuda.is_available()
    if options.device == "cuda" and not has_cuda:
        raise StartupError("--device cuda was asked for, but torch finds no CUDA device.")
    return torch.device("cuda" if has_cuda else "cpu")


def _choose_precision(options: EngineOptions, device: torch.device) -> str:
    if options.precision == "auto":
        has_bf16 = processor.has_bf16() if device.type == "cpu" else torch.cuda.is_bf16_supported(False)
        return "bf16" if has_bf16 else "fp32"
    if options.precision not in DTYPES:
        raise StartupError(
            f"The torch engine runs fp32 and bf16. For {options.precision}, use --engine onnx."
        )
    return options.precision
