"""A checkpoint's tensors, read one at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Never

import torch
from torch import Tensor
from tqdm import tqdm

from sightserve.engines.errors import StartupError
from sightserve.engines.model_files import open_weights, weight_files


class Weights:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        self._bar: tqdm[Never] | None = None
        for path in weight_files(folder):
            with open_weights(path, "pt") as file:
                self._files |= dict.fromkeys(file.keys(), path)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._files:
            raise StartupError(f"The checkpoint in {self._folder} has no tensor '{name}'.")
        # The file is mapped anew each time, and callers keep only copies: a lasting map would stay resident.
        with open_weights(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if self._bar is not None:
            self._bar.update(tensor.nbytes)
        return tensor

    def linear(self, *names: str) -> tuple[Tensor, Tensor | None]:
        """The weight and bias of a layer, or of several that read one input, stacked to run as one."""
        parts = [self[f"{name}.weight"] for name in names]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        has_bias = f"{names[0]}.bias" in self
        return weight, torch.cat([self[f"{name}.bias"] for name in names]) if has_bias else None

    @contextmanager
    def progress(self, description: str) -> Iterator[None]:
        total = sum(path.stat().st_size for path in set(self._files.values()))
        with tqdm(total=total, desc=description, unit="B", unit_scale=True, mininterval=1) as bar:
            self._bar = bar
            yield
            bar.total = bar.n  # some tensors are never needed
        self._bar = None
