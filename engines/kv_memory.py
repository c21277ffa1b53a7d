"""Sizing the KV cache, and holding it in host memory.

Each layer's keys, and its values, are one tensor [slots, kv_heads, capacity, head_size]: the only layout
that ONNX Runtime's CPU attention updates in place. On the host the operating system does the paging.
Every slot has address space for a whole context, but only pages that hold tokens cost memory.
"""

import math
import mmap
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sightserve.engines.errors import StartupError
from sightserve.engines.memory import MemoryShortage
from sightserve.engines.options import EngineOptions
from sightserve.engines.runner import Limits

MIB = 1 << 20
DEFAULT_KV_BYTES = 1024 * MIB
DEFAULT_MIN_TOKENS = 6144  # two pictures at Phi's highest resolution, and an answer
HOST_SEQUENCES, DEVICE_SEQUENCES = 32, 128
DEVICE_STEP_TOKENS, DEVICE_STEP_TILES = 2048, 16
SHARE_OF_FREE_MEMORY = 0.85  # the rest is for what steps need in passing
LEAST_DEVICE_TOKENS = 1024
LEAST_SLOT_TOKENS = 256  # on average, so that part-filled pages add little to a small pool
# Never handed back, since short requests would spend a tenth of their time getting the same pages again.
WARM_SLOT_BYTES = 2 * MIB


@dataclass(frozen=True)
class KVShape:
    num_layers: int
    num_heads: int
    head_size: int
    item_size: int
    page_tokens: int = 1  # this many neighbouring positions are interleaved, and can only be kept together

    @property
    def token_bytes(self) -> int:
        return 2 * self.num_layers * self.num_heads * self.head_size * self.item_size


class DeviceMemory(NamedTuple):
    free_bytes: int  # with the weights loaded
    is_paged: bool  # or else every slot costs a whole context


def plan_limits(
    options: EngineOptions,
    token_bytes: int,
    model_context: int,
    hidden_size: int,
    device: DeviceMemory | None,
) -> Limits:
    wanted = options.context_length
    if wanted and wanted > model_context:
        raise StartupError(
            f"--context-length is {wanted}, but this model takes {model_context} tokens at most."
        )
    num_slots = options.max_sequences or (DEVICE_SEQUENCES if device else HOST_SEQUENCES)
    if options.kv_cache_mb:
        kv_tokens = options.kv_cache_mb * MIB // token_bytes
        if kv_tokens < (wanted or 2):
            raise StartupError(
                f"--kv-cache-mb {options.kv_cache_mb} holds only {kv_tokens} tokens of context."
            )
    elif device:
        kv_tokens = int(SHARE_OF_FREE_MEMORY * device.free_bytes) // token_bytes
        if kv_tokens < (wanted or min(model_context, LEAST_DEVICE_TOKENS)):
            raise MemoryShortage(
                f"Beside the weights, the GPU has room for only {kv_tokens} tokens of context: "
                "free some of its memory, or use a smaller model, --precision or --context-length."
            )
    else:
        kv_tokens = max(DEFAULT_KV_BYTES // token_bytes, DEFAULT_MIN_TOKENS, wanted or 0)
    context = wanted or min(model_context, kv_tokens)
    if not device:
        # Enough to outweigh reading the weights. More would only make newcomers wait.
        step_tokens = 512 if hidden_size <= 1024 else 128
        return Limits(num_slots, context, kv_tokens, options.step_tokens or step_tokens)
    if not device.is_paged:
        if not wanted:
            context = min(context, max(kv_tokens // num_slots, DEFAULT_MIN_TOKENS))
        num_slots = min(num_slots, kv_tokens // context)
    else:
        num_slots = min(num_slots, max(kv_tokens // LEAST_SLOT_TOKENS, 1))
    kv_tokens = min(kv_tokens, num_slots * context)
    return Limits(num_slots, context, kv_tokens, options.step_tokens or DEVICE_STEP_TOKENS, DEVICE_STEP_TILES)


class HostKV:
    def __init__(self, kv: KVShape, num_slots: int, capacity: int, dtype: DTypeLike) -> None:
        self._page_tokens, self._warm_tokens = kv.page_tokens, WARM_SLOT_BYTES // kv.token_bytes
        shape = (num_slots, kv.num_heads, capacity + -capacity % kv.page_tokens, kv.head_size)
        size = math.prod(shape) * kv.item_size
        self._maps = [mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) for _ in range(2 * kv.num_layers)]
        if hasattr(mmap, "MADV_NOHUGEPAGE"):
            for memory in self._maps:
                memory.madvise(mmap.MADV_NOHUGEPAGE)  # or each head's first token would cost 2 MB
        # Layer 0's keys, layer 0's values, layer 1's keys, ...
        self.tensors: list[NDArray[Any]] = [np.frombuffer(m, dtype).reshape(shape) for m in self._maps]

    def keep(self, slot: int, source: int, length: int) -> None:
        length += -length % self._page_tokens
        slot_bytes, head_bytes, token_bytes, _ = self.tensors[0].strides
        kept_bytes = max(length, self._warm_tokens) * token_bytes
        heads = range(slot * slot_bytes, (slot + 1) * slot_bytes, head_bytes)
        tails = [tail for start in heads if (tail := _whole_pages(start + kept_bytes, start + head_bytes))]
        for memory, tensor in zip(self._maps, self.tensors, strict=True):
            for start, size in tails:
                memory.madvise(mmap.MADV_DONTNEED, start, size)
            if source != slot:
                tensor[slot, :, :length] = tensor[source, :, :length]


def _whole_pages(start: int, end: int) -> tuple[int, int] | None:
    """The start and size of those that lie inside a range."""
    start += -start % mmap.PAGESIZE
    end -= end % mmap.PAGESIZE
    return (start, end - start) if start < end else None
