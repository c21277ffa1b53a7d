"""Settings, gathered from the command line, the environment, a config file and a preset."""

import os
import tomllib
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveInt, ValidationError

from sightserve.engines.errors import StartupError
from sightserve.engines.options import EngineOptions

ENVIRONMENT_PREFIX = "SIGHTSERVE_"


class Settings(EngineOptions):
    host: str = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="the port to listen on")
    api_key: str | None = Field(None, description="the key that every request must carry")
    storage_mb: PositiveInt = Field(10_240, description="bound on uploaded files and batch results")

    def engine_options(self) -> EngineOptions:
        return EngineOptions(**self.model_dump(include=set(EngineOptions.model_fields)))

    def model_names(self) -> list[str]:
        """What requests may call the model: its id, the presets that stand for it, and its last part."""
        presets_of_it = [name for name, preset in presets().items() if preset["model"] == self.model]
        return [self.model, *presets_of_it, Path(self.model).absolute().name]


def presets() -> dict[str, dict[str, Any]]:
    files = [file for file in resources.files("sightserve.configs").iterdir() if file.name.endswith(".toml")]
    return {file.name.removesuffix(".toml"): tomllib.loads(file.read_text("utf-8")) for file in files}


def gather_settings(arguments: dict[str, Any]) -> Settings:
    """Earlier sources win: arguments, the environment, the config file, the preset."""
    environment = {
        name: os.environ.get(ENVIRONMENT_PREFIX + name.upper()) for name in [*Settings.model_fields, "config"]
    }
    chosen = {name: value for source in (environment, arguments) for name, value in source.items() if value}
    if config := chosen.pop("config", None):
        chosen = _read_config(Path(config)) | chosen
    preset = presets().get(str(chosen.get("model", Settings().model)))
    if preset:
        chosen = preset | chosen | {"model": preset["model"]}
    try:
        return Settings.model_validate(chosen)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = "there is no such setting" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise StartupError(f"Bad setting {problem['loc'][0]} = {problem['input']!r}: {reason}.") from error


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return {
            key.replace("-", "_"): value for key, value in tomllib.loads(path.read_text("utf-8-sig")).items()
        }
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path} as a TOML file in UTF-8: {error}.") from error
