"""Finding a model's folder, and reading its settings."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from sightserve.engines.errors import StartupError
from sightserve.engines.options import local_folder

GENAI_CONFIG = "genai_config.json"
SETTINGS_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
)

log = logging.getLogger(__name__)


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


def weight_files(folder: Path) -> list[Path]:
    if index := read_json(folder / "model.safetensors.index.json", optional=True):
        files = [folder / name for name in sorted(set(index["weight_map"].values()))]
    else:
        files = [folder / "model.safetensors"]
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
    kinds = set()
    for path in weight_files(folder):
        with open_weights(path, "numpy") as file:
            tensors = map(file.get_slice, file.keys())
            kinds |= {tensor.get_dtype() for tensor in tensors if len(tensor.get_shape()) > 1}
    return {"BF16": "bf16", "F32": "fp32"}.get(kinds.pop()) if len(kinds) == 1 else None


def locate(model: str, data_dir: Path) -> Path:
    """A local folder as it is; `owner/name` or `owner/name/sub/folder` by way of Hugging Face."""
    if folder := local_folder(model):
        return folder
    parts = model.split("/")
    if len(parts) < 2 or parts[0] in ("", ".", "..", "~"):
        raise StartupError(f"'{model}' is not a preset, a folder or a Hugging Face id such as owner/name.")
    repository, subfolder = "/".join(parts[:2]), "".join(f"{part}/" for part in parts[2:] if part)
    log.info("Fetching %s", model)
    settings = ["*.json", "*.jinja"]
    if not is_onnx_folder(_download(repository, subfolder, settings)):
        return _download(repository, subfolder, ["model*.safetensors"])
    # The hub's cache holds links, and ONNX Runtime refuses weights whose link leaves the graph's folder.
    own_copy = data_dir.expanduser() / "downloads" / repository
    return _download(repository, subfolder, [*settings, "*.onnx", "*data"], own_copy)


def _download(repository: str, subfolder: str, patterns: list[str], into: Path | None = None) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and local folders do without it

    wanted, deeper = [subfolder + pattern for pattern in patterns], f"{subfolder}*/*"
    try:
        root = snapshot_download(repository, local_dir=into, allow_patterns=wanted, ignore_patterns=deeper)
    except (OSError, ValueError) as error:
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise StartupError(
            f"'{repository}' is no local folder, and cannot be downloaded: {reason}"
        ) from error
    return Path(root) / subfolder
