"""Getting a checkpoint exported: in a process of its own, and for serving only once."""

import hashlib
import logging
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from sightserve.engines import pipes, processor
from sightserve.engines.errors import StartupError
from sightserve.engines.families import family_of
from sightserve.engines.model_files import is_onnx_folder, weight_files
from sightserve.engines.onnx.manifest import ExportPrecision
from sightserve.engines.options import Precision

EXPORTER_VERSION = 1  # raise it whenever the same checkpoint would give other graphs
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


def export_precision(asked: Precision, on_host: bool) -> ExportPrecision:
    if asked == "bf16":
        raise StartupError("The ONNX engine runs fp32, int8 and int4. For bf16, use --engine torch.")
    if asked == "auto":
        return "int8" if on_host and processor.has_int8() else "fp32"
    return asked


def cached_export(checkpoint: Path, precision: ExportPrecision, data_dir: Path) -> Path:
    folder = data_dir.expanduser() / "exports" / f"{precision}-{_digest(checkpoint)}"
    if not folder.exists():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{folder}.lock"):
                if not folder.exists():  # another server may have been at it
                    export_in_child(checkpoint, folder, precision)
        except OSError as error:
            raise StartupError(
                f"Cannot write to {folder.parent}: {error.strerror}. Set --data-dir."
            ) from error
    return folder


def export_in_child(checkpoint: Path, folder: Path, precision: ExportPrecision) -> None:
    """The child takes torch and the export's memory away with it. The folder appears whole or not at all."""
    if is_onnx_folder(checkpoint):
        raise StartupError(f"{checkpoint} is already an ONNX model.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise StartupError(f"{folder} already exists and is not an empty folder.")
    family_of(checkpoint)  # a model we cannot export fails here, at once
    folder = folder.resolve()
    partial = folder.with_name(f".{folder.name}.partial")
    log.info("Exporting to %s in %s", folder, precision)
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        command, pipe = pipes.child_command("sightserve.engines.onnx.export"), subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=pipes.child_environment()) as child:
            assert child.stdin and child.stdout
            pipes.send(child.stdin, (checkpoint, partial, precision))
            outcome = pipes.receive(child.stdout)
        if outcome is not True:
            raise outcome or StartupError(f"The export ended with status {child.returncode}.")
        partial.rename(folder)
    except OSError as error:
        raise StartupError(f"Cannot write {folder}: {error.strerror}.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _digest(checkpoint: Path) -> str:
    """Of the contents, since names and dates survive a change of weights."""
    digest = hashlib.sha256(f"{version('sightserve')} {EXPORTER_VERSION}".encode())
    for path in [*weight_files(checkpoint), *(checkpoint / name for name in SETTINGS_FILES)]:
        if path.exists():
            with path.open("rb") as file:
                digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]
