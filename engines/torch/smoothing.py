"""Smoothing, which every quantised layer starts with.

A few input channels are far larger than the rest and would take up the whole integer range. They are scaled
down and their weights up, which leaves the product as it was (SmoothQuant).
"""

from pathlib import Path
from typing import NamedTuple, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

SMALLEST = 1e-5
PROFILES = "profiles.safetensors"


class InputProfile(NamedTuple):
    """What calibration saw flow into a linear layer, channel by channel."""

    means: Tensor
    deviations: Tensor
    peaks: Tensor
    lowest: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> Self:
        return cls(rows.mean(0), rows.std(0), peaks_of(rows), rows.amin(0))

    @classmethod
    def pooled(cls, profiles: list[Self]) -> Self:
        means, deviations, peaks, lowest = map(torch.stack, zip(*profiles, strict=True))
        variances = deviations.square().mean(0) + means.var(0, correction=0)
        return cls(means.mean(0), variances.sqrt().clamp(min=SMALLEST), peaks_of(peaks), lowest.amin(0))

    @property
    def is_mostly_positive(self) -> bool:
        """As after a GELU."""
        return bool(self.lowest.min() > -0.2)

    def smoothing_by_peaks(self, weight: Tensor) -> Tensor:
        """What to multiply each channel's weights by, where its inputs are rounded as they come."""
        return self.peaks.pow(0.4) / peaks_of(weight).pow(0.6)

    def smoothing_by_energy(self, weight: Tensor) -> Tensor:
        """The same, where inputs are first centred and mixed, which leaves no peaks."""
        energies = torch.stack([rows.float().square().sum(0) for rows in weight.split(128)]).sum(0)
        return (self.deviations / (energies / len(weight)).sqrt().clamp(min=SMALLEST)).sqrt()


def peaks_of(rows: Tensor) -> Tensor:
    """The fourth-power mean of each column. It heeds peaks, but unlike the maximum is not ruled by one."""
    return rows.square().square().mean(0).pow(0.25).clamp(min=SMALLEST)


def save_profiles(profiles: list[InputProfile], folder: Path) -> None:
    save_file({str(index): torch.stack(profile) for index, profile in enumerate(profiles)}, folder / PROFILES)


def load_profiles(folder: Path) -> list[InputProfile]:
    tensors = load_file(folder / PROFILES)
    return [InputProfile(*tensors[str(index)]) for index in range(len(tensors))]
