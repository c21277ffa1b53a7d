"""Causal attention for a flat ragged batch, over KV slots in host memory."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sightserve.engines.runner import FlatBatch, Row
from sightserve.engines.torch.decoder_spec import DecoderSpec


class _Group(NamedTuple):
    """Rows that attend in one call: neighbouring slots that bring equally many tokens."""

    slots: slice
    tokens: slice
    length: int
    mask: Tensor | None  # [rows, 1, queries per KV head, length], to add to the scores


class StepAttention:
    """Works out a step's indices and masks once, for all layers. Rows come sorted by slot."""

    def __init__(
        self,
        spec: DecoderSpec,
        kv: list[Tensor],
        rope: tuple[Tensor, Tensor],
        rows: list[Row],
        batch: FlatBatch,
    ) -> None:
        self._spec, self._kv = spec, kv
        self._positions, self._slots = torch.from_numpy(batch.positions), torch.from_numpy(batch.slots)
        cos, sin = (table[batch.rope_rows][:, None] for table in rope)  # [tokens, 1, rotated / 2]
        self._cos, self._sin = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
        self._groups: list[_Group] = []
        first = 0
        for index, row in enumerate(rows):
            after = rows[index + 1] if index + 1 < len(rows) else None
            if not (after and after.slot == row.slot + 1 and len(after.token_ids) == len(row.token_ids) == 1):
                self._groups.append(self._group(rows[first : index + 1], batch.offsets[first]))
                first = index + 1

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        """[tokens, (heads + 2 * kv_heads) * head] -> [tokens, heads * head]"""
        heads, kv_heads, size = self._spec.num_heads, self._spec.num_kv_heads, self._spec.head_size
        keys, values = self._kv[2 * layer], self._kv[2 * layer + 1]
        qkv = qkv.view(len(qkv), -1, size)
        rotated = qkv[:, : heads + kv_heads, : self._cos.shape[-1]]
        rotated.copy_(torch.addcmul(rotated * self._cos, rotated.roll(rotated.shape[-1] // 2, -1), self._sin))
        q, k, v = qkv.split([heads, kv_heads, kv_heads], dim=1)
        keys[self._slots, :, self._positions] = k
        values[self._slots, :, self._positions] = v

        parts = []
        for slots, tokens, length, mask in self._groups:
            num_rows = slots.stop - slots.start
            # Heads that share a KV head attend as further queries, so keys are read once and never repeated.
            queries = q[tokens].view(num_rows, -1, kv_heads, heads // kv_heads, size).transpose(1, 2)
            mixed = F.scaled_dot_product_attention(
                queries.flatten(2, 3), keys[slots, :, :length], values[slots, :, :length], mask
            )  # [rows, kv_heads, tokens * group, head]
            parts.append(mixed.reshape(queries.shape).transpose(1, 2).reshape(-1, heads * size))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _group(self, rows: list[Row], offset: int) -> _Group:
        spec, length = self._spec, max(row.end for row in rows)
        tokens = slice(offset, offset + sum(len(row.token_ids) for row in rows))
        positions = self._positions[tokens].view(len(rows), 1, -1, 1)
        ages = positions - torch.arange(length)  # [rows, 1, tokens, length]
        mask = None
        if any(row.start + 1 < length for row in rows) or length > (spec.window or length):
            hidden = (ages < 0) | (ages >= (spec.window or length))
            mask = self._kv[0].new_zeros(ages.shape).masked_fill_(hidden, -torch.inf)
            mask = mask.repeat_interleave(spec.num_heads // spec.num_kv_heads, dim=2)
        return _Group(slice(rows[0].slot, rows[-1].slot + 1), tokens, length, mask)
