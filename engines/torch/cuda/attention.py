"""Causal attention for a whole ragged batch in one launch, over a pool of KV pages."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from sightserve.engines.torch.cuda import programs
from sightserve.engines.torch.cuda.device import Device
from sightserve.engines.torch.cuda.orders import Orders
from sightserve.engines.torch.cuda.pages import PAGE_TOKENS, PageCopy
from sightserve.engines.torch.decoder_spec import DecoderSpec
from sightserve.engines.torch.kernels import Attend, Kernels

# Queries that attend together. The smaller is the least that tensor cores take.
FEW_QUERIES, MANY_QUERIES = 16, 64
KEY_BYTES_AT_ONCE = 16 << 10  # with as many of values, twice over, they fit any GPU's shared memory
HEADS_AT_ONCE = 8
MOST_SPLITS = 16
PROGRAMS_PER_PROCESSOR = 12  # several times what runs at once, since one long row may stand among short ones


class PagedKV:
    def __init__(
        self, spec: DecoderSpec, context_length: int, num_pages: int, kernels: Kernels, device: Device
    ) -> None:
        self._spec, self._num_processors = spec, device.num_processors
        # Without tensor cores, which take no fp32, many queries would not fit in registers.
        self._takes_many = device.has_tensor_cores and kernels.dtype != torch.float32
        self._rope = [table.to(kernels.device) for table in spec.rope_tables(context_length)]
        sizes = (2 * spec.num_layers, num_pages, spec.num_kv_heads, PAGE_TOKENS, spec.head_size)
        self._pool = torch.zeros(sizes, dtype=kernels.dtype, device=kernels.device)
        self._head = {"HEAD": spec.head_size, "HEAD_ROOM": max(next_power_of_2(spec.head_size), 16)}
        self._sizes = self._head | {
            "HEADS": spec.num_heads,
            "KV_HEADS": spec.num_kv_heads,
            "HALF": self._rope[0].shape[1],
            "PAGE": PAGE_TOKENS,
        }

    def copy(self, copy: PageCopy) -> None:
        self._pool[:, copy.target] = self._pool[:, copy.source]

    def block_tokens(self, is_short: bool) -> int:
        return self._num_queries(is_short) // (self._spec.num_heads // self._spec.num_kv_heads)

    def attention(self, orders: Orders, is_short: bool) -> Attend:
        """A short step has too few queries to keep a GPU busy, so each row's keys are split up."""
        spec, num_blocks, sizes = self._spec, len(orders.blocks), self._sizes
        wanted = (
            cdiv(PROGRAMS_PER_PROCESSOR * self._num_processors, num_blocks * spec.num_kv_heads)
            if is_short
            else 1
        )
        splits = min(next_power_of_2(wanted), MOST_SPLITS)
        key_bytes = KEY_BYTES_AT_ONCE if self._takes_many else KEY_BYTES_AT_ONCE // 2
        keys_at_once = key_bytes // (sizes["HEAD_ROOM"] * self._pool.itemsize)
        blocking = {"QUERIES": self._num_queries(is_short), "KEYS": min(max(keys_at_once, 16), 64)}

        def attend(layer: int, qkv: Tensor) -> Tensor:
            """[tokens, (heads + 2 * kv_heads) * head] -> [tokens, heads * head]"""
            tensors = qkv, self._pool[2 * layer], self._pool[2 * layer + 1]
            rope = orders.rope_rows, *self._rope
            programs.store_kv[len(qkv), cdiv(spec.num_kv_heads, HEADS_AT_ONCE)](
                *tensors, orders.cells, *rope, **sizes, HEADS_AT_ONCE=HEADS_AT_ONCE
            )
            parts = mixed = qkv.new_empty(len(qkv), spec.num_heads * spec.head_size)
            log_totals = qkv.new_empty(len(qkv), spec.num_heads, splits, dtype=torch.float32)
            if splits > 1:
                parts = log_totals.new_empty(*log_totals.shape, spec.head_size)
            programs.attend[num_blocks, spec.num_kv_heads, splits](
                *tensors,
                orders.blocks,
                orders.pages,
                *rope,
                parts,
                log_totals,
                **sizes,
                **blocking,
                WINDOW=spec.window or spec.context_length,
                num_stages=2,
            )
            if splits > 1:
                programs.merge_splits[len(qkv) * spec.num_heads,](
                    parts, log_totals, mixed, **self._head, SPLITS=splits
                )
            return mixed

        return attend

    def _num_queries(self, is_short: bool) -> int:
        group = next_power_of_2(self._spec.num_heads // self._spec.num_kv_heads)
        return int(max(MANY_QUERIES if self._takes_many and not is_short else FEW_QUERIES, group))
