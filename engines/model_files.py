"""Finding a model's folder, and reading its settings."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from safetensors import SafetensorError, safe_open

from sightserve.engines.errors import StartupError
from sightserve.engines.options import local_folder

GENAI_CONFIG = "genai_config.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
SETTINGS_FILES = (
    TOOL_TEMPLATE,
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} should hold a JSON object.")
    return content


def is_onnx_folder(folder: Path) -> bool:
    return (folder / GENAI_CONFIG).exists()


def inside_folder(name: str) -> str:
    """For a path that one of a model's files gives."""
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or ":" in name:
        raise ValueError("the path must stay inside the model's folder")
    return str(path)


def weight_files(folder: Path) -> list[Path]:
    index_file, files = folder / "model.safetensors.index.json", [folder / "model.safetensors"]
    if index := read_json(index_file, optional=True):
        try:
            files = [folder / inside_folder(name) for name in sorted(set(index["weight_map"].values()))]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise StartupError(
                f"{index_file} needs a weight_map that names only files inside the model's folder."
            ) from error
    for file in files:
        if not file.is_file():
            raise StartupError(f"{file} is missing. Weights are read from safetensors files only.")
    return files


@contextmanager
def open_weights(path: Path, framework: str) -> Iterator[Any]:
    try:
        with safe_open(path, framework) as file:
            yield file
    except SafetensorError as error:
        raise StartupError(f"{path} is damaged or cut short: {error}.") from error


def stored_precision(folder: Path) -> str | None:
    """The type of a checkpoint's matrices, if they all have the same, spelt as `--precision` does."""
    kinds = {kind for _, kind, _ in _matrices(folder)}
    return {"BF16": "bf16", "F32": "fp32"}.get(kinds.pop()) if len(kinds) == 1 else None


def num_layer_weights(folder: Path) -> int:
    """Those that every path holds in its own precision, unlike embeddings and heads."""
    return sum(size for name, _, size in _matrices(folder) if ".layers." in name)


def _matrices(folder: Path) -> Iterator[tuple[str, str, int]]:
    """The name, type and number of weights of each."""
    for path in weight_files(folder):
        with open_weights(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_slice(name)
                if len(shape := tensor.get_shape()) > 1:
                    yield name, tensor.get_dtype(), math.prod(shape)


def locate(model: str, data_dir: Path) -> Path:
    """A local folder as it is; `owner/name` or `owner/name/sub/folder` by way of Hugging Face."""
    if folder := local_folder(model):
        return folder
    if "://" in model:  # not repeated, since it may hold a password
        raise StartupError(
            "Models are not loaded from URLs: give a folder, or a Hugging Face id such as owner/name."
        )
    if Path(model).expanduser().is_file():
        raise StartupError(
            f"{model} is a file: give the folder of a safetensors checkpoint or an ONNX model."
        )
    from sightserve.engines.hub.fetching import fetch  # slow to import, and local folders do without it

    return fetch(model, data_dir.expanduser() / "downloads")
