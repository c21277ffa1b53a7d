"""`sightserve.json`, which marks a folder as our own export and says what `genai_config.json` cannot."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from sightserve.engines.errors import StartupError
from sightserve.engines.model_files import read_json

MANIFEST = "sightserve.json"

ExportPrecision = Literal["fp32", "fp16", "int8", "int4"]
Activations = Literal["fp32", "fp16"]


class Manifest(BaseModel):
    format: Literal[1] = 1  # every later release must go on opening it
    precision: ExportPrecision
    activations: Activations = "fp32"  # and the KV cache. CUDA attends only in fp16.
    short_rope_limit: int | None

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        content = read_json(folder / MANIFEST, optional=True)
        try:
            return cls.model_validate(content) if content else None
        except ValidationError as error:
            raise StartupError(
                f"{folder / MANIFEST} is damaged, or was written by a newer Sightserve."
            ) from error
