"""All that the GPU is told about a step, as one run of integers that crosses in one copy."""

from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sightserve.engines.runner import FlatBatch, Row
from sightserve.engines.torch.cuda.pages import PAGE_TOKENS, Pages

BLOCK_FIELDS = 4
ALIGNMENT = 4  # integers; Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes


class StepSize(NamedTuple):
    """A recorded step has more places than it needs. They hold zeros, which touch only the scratch page."""

    tokens: int
    logits: int
    blocks: int

    @classmethod
    def of(cls, rows: list[Row], block_tokens: int) -> Self:
        lengths = [len(row.token_ids) for row in rows]
        num_logits = max(sum(row.num_logits for row in rows), 1)  # not every kernel takes an empty tensor
        return cls(sum(lengths), num_logits, sum(-(-length // block_tokens) for length in lengths))

    def starts(self) -> list[int]:
        """Of each part of the orders."""
        lengths = [self.tokens, self.tokens, self.tokens, self.logits, BLOCK_FIELDS * self.blocks]
        return [0, *accumulate(length + -length % ALIGNMENT for length in lengths)]


class Orders(NamedTuple):
    token_ids: Tensor
    rope_rows: Tensor
    cells: Tensor  # where each token's key and value go: page * PAGE_TOKENS + place
    logit_rows: Tensor
    # A few tokens of one row that attend together: [first token, count, first position, start in `pages`]
    blocks: Tensor
    pages: Tensor  # each row's, end to end

    @classmethod
    def within(cls, numbers: Tensor, size: StepSize) -> Self:
        ids, ropes, cells, wanted, blocks, pages = numbers.tensor_split(size.starts()[1:])
        count = size.tokens
        blocks = blocks.view(-1, BLOCK_FIELDS)
        return cls(ids[:count], ropes[:count], cells[:count], wanted[: size.logits], blocks, pages)


def write_orders(
    rows: list[Row], batch: FlatBatch, pages: Pages, size: StepSize, block_tokens: int
) -> NDArray[np.int32]:
    blocks: list[int] = []
    listed: list[int] = []
    list_starts = np.zeros(len(pages.of_slot), np.int64)
    for row, offset in zip(rows, batch.offsets, strict=True):
        count, list_starts[row.slot] = len(row.token_ids), len(listed)
        for first in range(0, count, block_tokens):
            blocks += offset + first, min(count - first, block_tokens), row.start + first, len(listed)
        listed += pages.of_slot[row.slot]
    all_pages = np.array(listed, np.int32)
    page_numbers, places = np.divmod(batch.positions, PAGE_TOKENS)
    cells = all_pages[list_starts[batch.slots] + page_numbers] * PAGE_TOKENS + places

    starts = size.starts()
    numbers = np.zeros(starts[-1] + len(all_pages), np.int32)
    parts: list[Any] = [batch.token_ids, batch.rope_rows, cells, batch.logit_rows, blocks, all_pages]
    for start, part in zip(starts, parts, strict=True):
        numbers[start : start + len(part)] = part
    return numbers
