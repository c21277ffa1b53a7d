"""Runs a checkpoint on a GPU. `run` only queues a step, and does not wait for it."""

from functools import partial

import torch
from torch import Tensor

from sightserve.engines.errors import StartupError
from sightserve.engines.families.base import Family
from sightserve.engines.kv_memory import DEVICE_STEP_TILES, DEVICE_STEP_TOKENS, DeviceMemory, plan_limits
from sightserve.engines.options import EngineOptions
from sightserve.engines.runner import FlatBatch, Row, split_logits
from sightserve.engines.tiles import Floats, Tile
from sightserve.engines.torch.cuda.arrays import DeviceArrays
from sightserve.engines.torch.cuda.attention import PagedKV
from sightserve.engines.torch.cuda.device import Device, Work
from sightserve.engines.torch.cuda.kernels import CudaKernels
from sightserve.engines.torch.cuda.orders import Orders, StepSize, write_orders
from sightserve.engines.torch.cuda.pages import Pages
from sightserve.engines.torch.cuda.proof import prove_attention
from sightserve.engines.torch.decoder_spec import DecoderSpec
from sightserve.engines.torch.networks import DTYPES, Networks

# Steps of text up to these many tokens are recorded. Longer ones keep the GPU busy while Python launches.
RECORDED_TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


class CudaRunner:
    def __init__(self, family: Family, options: EngineOptions, device: Device) -> None:
        if options.precision not in DTYPES:
            remedy = "Use --device cpu, or --engine onnx."
            raise StartupError(f"The torch engine runs {options.precision} on the CPU only. {remedy}")
        self._device, self._arrays = device, DeviceArrays(device)
        self._kernels = kernels = CudaKernels(DTYPES[options.precision], device.place)
        spec = DecoderSpec.of(family.decoder_config())
        prove_attention(spec, kernels, device)
        self._networks = networks = Networks(family, spec, kernels)
        self._rehearse(options.step_tokens or DEVICE_STEP_TOKENS)
        memory = DeviceMemory(device.free_bytes(), is_paged=True)
        limits = plan_limits(
            options, kernels.kv_shape(spec).token_bytes, spec.context_length, spec.hidden_size, memory
        )
        self.traits = networks.traits(options.precision, limits, self._arrays)
        self._pages = Pages(limits)
        self._kv = PagedKV(spec, limits.context_length, self._pages.count, kernels, device)

        # The largest first, so that the others fit in the memory that it has used.
        sizes = [StepSize(n, n, n) for n in reversed(RECORDED_TOKENS) if n <= limits.step_tokens]
        room = sizes[0].starts()[-1] + self._pages.count
        self._recorded_orders = torch.zeros(room, dtype=torch.int32, device=device.place)
        with torch.inference_mode():
            self._recordings: dict[StepSize, Work] = {
                size: device.record(partial(self._step, Orders.within(self._recorded_orders, size), [], True))
                for size in sizes
            }

    @torch.inference_mode()
    def encode(self, tiles: list[Tile]) -> list[Floats]:
        assert self._networks.tower
        pixels = torch.cat([self._arrays.put(tile.pixels).float() for tile in tiles])  # most cross as bytes
        values = pixels.permute(0, 3, 1, 2)  # [tiles, 3, size, size]
        tiles[0].scale.apply(values, self._arrays)
        embeddings = self._networks.tower(values.to(self._kernels.dtype)).float()  # [tiles, rows, hidden]
        return [self._arrays.get(rows) for rows in embeddings]

    @torch.inference_mode()
    def run(self, rows: list[Row]) -> dict[int, Tensor]:
        for row in rows:
            for copy in self._pages.make_writable(row.slot, row.start, row.end):
                self._kv.copy(copy)
        batch = FlatBatch.of(rows, self.traits.short_rope_limit)
        num_tokens, num_logits = len(batch.token_ids), len(batch.logit_rows)
        fitting = [size for size in self._recordings if size.tokens >= num_tokens and not batch.media]
        block_tokens = self._kv.block_tokens(is_short=bool(fitting))
        size = min(fitting or [StepSize.of(rows, block_tokens)])
        numbers = write_orders(rows, batch, self._pages, size, block_tokens)
        if fitting:
            self._recorded_orders[: len(numbers)].copy_(self._device.staged(numbers), non_blocking=True)
            logits = self._recordings[size]()
        else:
            logits = self._step(Orders.within(self._arrays.put(numbers), size), batch.media, False)
        return split_logits(logits[:num_logits].to(torch.float32, copy=True), rows)

    def keep(self, slot: int, source: int, length: int) -> None:
        self._pages.keep(slot, source, length)

    def _step(self, orders: Orders, media: list[tuple[int, Floats]], is_short: bool) -> Tensor:
        """-> [logits, vocabulary]"""
        x = self._networks.embedding.embed(orders.token_ids, media, self._arrays.put)  # [tokens, hidden]
        x = self._networks.transformer(x, self._kv.attention(orders, is_short))
        logits: Tensor = self._networks.head(x.index_select(0, orders.logit_rows))
        return logits

    @torch.inference_mode()
    def _rehearse(self, step_tokens: int) -> None:
        """The largest step and the most tiles, so that the memory which they need does not count as free."""
        networks, spec = self._networks, self._networks.spec
        zeros = partial(torch.zeros, dtype=self._kernels.dtype, device=self._kernels.device)
        if tower := networks.tower:
            tower(zeros(DEVICE_STEP_TILES, 3, tower.spec.tile_size, tower.spec.tile_size))
        mixed = zeros(step_tokens, spec.num_heads * spec.head_size)
        networks.head(networks.transformer(zeros(step_tokens, spec.hidden_size), lambda *_: mixed)).float()
