"""Logits that stay on torch's device, and are sampled there."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from sightserve.engines.arrays import Arrays
from sightserve.engines.torch.cuda.device import Device


class DeviceArrays(Arrays):
    library = torch
    rows_at_once = 256

    def __init__(self, device: Device) -> None:
        self._device = device

    def put(self, array: NDArray[Any]) -> Tensor:
        return self._device.staged(array).to(self._device.place, non_blocking=True)

    def get(self, array: Tensor) -> NDArray[Any]:
        return array.cpu().numpy()

    def stack(self, rows: Sequence[Tensor], length: int, width: int) -> Tensor:
        return F.pad(torch.stack(list(rows))[:, :length], (0, width - length), value=-torch.inf).contiguous()

    def copy(self, array: Tensor) -> Tensor:
        return array.clone()

    def hide(self, scores: Tensor, where: Tensor) -> None:
        scores.masked_fill_(where, -torch.inf)

    def kth_largest(self, values: Tensor, ranks: list[int]) -> Tensor:
        return values.topk(max(ranks)).values.gather(1, self.put(np.array(ranks)[:, None] - 1))

    def check(self) -> None:
        self._device.wait()
