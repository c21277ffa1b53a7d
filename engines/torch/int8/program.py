"""A network written down as stages over fixed buffers, so that running it takes no Python between layers."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from sightserve.engines.torch.int8 import execution
from sightserve.engines.torch.int8.attention import ATTENTION, Places, Scratch
from sightserve.engines.torch.int8.linear import LINEAR
from sightserve.engines.torch.int8.packing import PackedWeights, padded
from sightserve.engines.torch.int8.vectors import LANES, ROWS


class Program:
    def __init__(self, max_tokens: int, width: int) -> None:
        self.max_tokens = max_tokens
        self._buffers: dict[tuple[str, int, torch.dtype], Tensor] = {}
        self._stages: list[tuple[int, int]] = []
        self._linears: list[dict[str, Any]] = []
        self._attentions: list[dict[str, Any]] = []
        self.input = self.output = self.buffer("input", width)

    def buffer(self, use: str, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """All layers share one buffer for each use. Kernels read a little past the last token."""
        if (use, width, dtype) not in self._buffers:
            whole = torch.zeros(self.max_tokens + ROWS, padded(width), dtype=dtype)
            self._buffers[use, width, dtype] = whole[:, :width]
        return self._buffers[use, width, dtype]

    def add_linear(self, weights: PackedWeights, x: Tensor, residual: Tensor | None) -> Tensor:
        """A residual is added to in place. `y` may be `x`, which is rounded before `y` is written."""
        y = self.buffer("product", weights.num_outputs) if residual is None else residual
        width, num_blocks = x.stride(0), x.stride(0) // weights.fields["block"]
        buffers = {
            "x": x,
            "y": y,
            "levels": self.buffer("levels", width, torch.int8),
            "steps": self.buffer("steps", num_blocks),
            "offsets": self.buffer("offsets", num_blocks, torch.int32),
        }
        sizes = {"x_width": width, "y_width": y.stride(0), "adds_to_y": residual is not None}
        self._stages += [(kind, len(self._linears)) for kind in (execution.ROUND, execution.MULTIPLY)]
        self._linears.append(weights.fields | sizes | {name: b.data_ptr() for name, b in buffers.items()})
        return y

    def add_attention(self, qkv: Tensor, keys: Tensor, values: Tensor, **fields: int) -> Tensor:
        y = self.buffer("attended", fields["heads"] * fields["head_size"])
        buffers = {"qkv": qkv, "y": y, "keys": keys, "values": values}
        fields |= {"qkv_width": qkv.stride(0), "y_width": y.stride(0)}
        fields["padded_head"] = padded(fields["head_size"], LANES)
        self._stages += [(kind, len(self._attentions)) for kind in (execution.FILE, execution.ATTEND)]
        self._attentions.append(fields | {name: b.data_ptr() for name, b in buffers.items()})
        return y

    def run(self, x: Tensor, places: Places) -> Tensor:
        """[tokens, width] in and out. The result lasts until the next run."""
        count, width = x.shape
        self.input[:count] = x
        if padding := padded(width) - width:  # a residual is added there too, and one NaN would stay for good
            self.input.as_strided((count, padding), self.input.stride(), width).zero_()
        self._execute(places)
        return self.output[:count]

    @functools.cached_property
    def _execute(self) -> Callable[[Places], None]:
        stages, num_threads = np.array(self._stages, np.int64), torch.get_num_threads()
        # Numba and torch share OpenMP's threads, which would be made anew whenever their number changed.
        numba.set_num_threads(min(num_threads, numba.get_num_threads()))
        linears, attentions = _table(self._linears, LINEAR), _table(self._attentions, ATTENTION)
        head, capacity = (attentions[name].max(initial=LANES) for name in ("padded_head", "capacity"))
        capacity = max(capacity, linears["block"].max(initial=0))
        # Rows whose distance is a power of two would all fall into the same lines of the cache.
        widths = head, LANES, capacity + LANES, max(head, capacity) // 2 + LANES
        heads, bounds, scores, packed = (torch.zeros(num_threads * ROWS, width).numpy() for width in widths)
        scratch = Scratch(heads, bounds, scores, packed.view(np.int32))

        def execute(places: Places) -> None:
            counters = execution.new_counters(len(stages), num_threads)
            execution.execute(stages, linears, attentions, places, scratch, counters)

        return execute


def _table(records: list[dict[str, Any]], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    return np.array([tuple(record[name] for name in dtype.names or ()) for record in records], dtype)
