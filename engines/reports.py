"""What the engine's process tells the server."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from sightserve.engines.contract import Event, Load, ModelInfo, Tally

Addressed = tuple[str, Event]  # with its request's id


class Ready(NamedTuple):
    info: ModelInfo
    folder: Path
    uses_gpu: bool

    @property
    def kind(self) -> str:
        """What a restart must not change, and what replicas must have in common."""
        commits = re.findall("[0-9a-f]{40}", str(self.folder))  # downloads are kept by commit
        revision = f" at commit {commits[-1]}" if commits else ""
        return self.info.fingerprint + " on a GPU" * self.uses_gpu + revision


class Vitals(NamedTuple):
    load: Load
    kv_usage: float
    counts: Counter[Tally]  # since the last report


class Report(NamedTuple):
    events: list[Addressed]
    vitals: Vitals | None = None  # from the step loop alone, so they also show that it turns
