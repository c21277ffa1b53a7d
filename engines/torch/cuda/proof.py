"""Holds the attention kernels against the CPU's at start-up, since they are compiled anew for each GPU."""

from dataclasses import replace

import torch

from sightserve.engines.errors import StartupError
from sightserve.engines.runner import FlatBatch, Limits, Row
from sightserve.engines.torch.attention import StepAttention
from sightserve.engines.torch.cuda.arrays import DeviceArrays
from sightserve.engines.torch.cuda.attention import PagedKV
from sightserve.engines.torch.cuda.device import Device
from sightserve.engines.torch.cuda.orders import Orders, StepSize, write_orders
from sightserve.engines.torch.cuda.pages import Pages
from sightserve.engines.torch.decoder_spec import DecoderSpec
from sightserve.engines.torch.kernels import Kernels

LENGTH = 80  # more than a kernel reads at once
TOLERANCE = 0.1  # for outputs near 1. Rounding to bf16 makes a fifth of it, and a fault ten times it.


@torch.inference_mode()
def prove_attention(spec: DecoderSpec, kernels: Kernels, device: Device) -> None:
    spec, pages = replace(spec, num_layers=1), Pages(Limits(1, LENGTH, LENGTH, LENGTH))
    paged = PagedKV(spec, LENGTH, pages.count, kernels, device)
    plain = list(torch.zeros(2, 1, spec.num_kv_heads, LENGTH, spec.head_size))
    width = (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_size
    chance = torch.Generator().manual_seed(0)
    for row, is_short in (Row(0, 0, [0] * (LENGTH - 2), 1), False), (Row(0, LENGTH - 2, [0, 0], 1), True):
        pages.make_writable(row.slot, row.start, row.end)
        batch, block_tokens = FlatBatch.of([row], None), paged.block_tokens(is_short)
        size = StepSize.of([row], block_tokens)
        numbers = write_orders([row], batch, pages, size, block_tokens)
        orders = Orders.within(DeviceArrays(device).put(numbers), size)
        qkv = torch.randn(size.tokens, width, generator=chance).to(kernels.dtype)
        found = paged.attention(orders, is_short)(0, kernels.place(qkv))
        expected = StepAttention(spec, plain, spec.rope_tables(LENGTH), [row], batch)(0, qkv.float())
        if not torch.allclose(found.float().cpu(), expected, rtol=0, atol=TOLERANCE):
            raise StartupError(
                "The attention kernels give wrong results on this GPU. "
                "Try another --precision, --engine onnx or --device cpu."
            )
