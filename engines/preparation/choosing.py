"""Gets a checkpoint ready on the fastest path that it has earned."""

import json
import logging
import shutil
from pathlib import Path

from sightserve.engines import processor
from sightserve.engines.errors import StartupError
from sightserve.engines.families import family_of
from sightserve.engines.model_files import is_onnx_folder, stored_precision
from sightserve.engines.options import EngineOptions
from sightserve.engines.preparation.child import run_in_child
from sightserve.engines.preparation.paths import (
    ComputePath,
    Gpu,
    candidates,
    has_onnx_runtime,
    require_onnx_runtime,
)
from sightserve.engines.preparation.store import Store, appearing_whole
from sightserve.engines.preparation.verdicts import Verdict

VERDICT = "verdict.json"

log = logging.getLogger(__name__)


def prepare(checkpoint: Path, options: EngineOptions, gpu: Gpu | None) -> tuple[Path | None, EngineOptions]:
    """What the chosen path needs besides the checkpoint, and the options with that path filled in."""
    family_of(checkpoint)  # a model we cannot run fails here, at once
    store = Store(checkpoint, options.data_dir)
    options = options.model_copy(update={"device": "cuda" if gpu else "cpu"})
    *on_trial, last = candidates(options, gpu)
    machine = "cuda" if gpu else processor.signature()
    for path in on_trial:
        try:
            is_own_type = path.precision == stored_precision(checkpoint)
            if is_own_type or _accepts(path, _verdict(store, path, options, machine)):
                return _prepared(store, path), path.applied_to(options)
        except StartupError as error:
            log.warning("%s could not be checked: %s Taking the next precision up.", path, error)
    return _prepared(store, last), last.applied_to(options)


def export(checkpoint: Path, folder: Path, options: EngineOptions) -> None:
    if is_onnx_folder(checkpoint):
        raise StartupError(f"{checkpoint} is already an ONNX model.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise StartupError(f"{folder} already exists and is not an empty folder.")
    family_of(checkpoint)
    gpu = Gpu(has_bf16=False) if options.device == "cuda" else None
    *on_trial, last = candidates(options.model_copy(update={"engine": "onnx"}), gpu)
    try:
        with appearing_whole(folder.resolve()) as partial:
            for path in on_trial:
                if not has_onnx_runtime():
                    raise StartupError(
                        "Checking int8 needs sightserve[cpu]. Install it, or name a --precision."
                    )
                _export(checkpoint, partial, path)
                if _accepts(path, _check(checkpoint, partial, path, options)):
                    return
                shutil.rmtree(partial)
                partial.mkdir()
            _export(checkpoint, partial, last)
    except OSError as error:
        raise StartupError(f"Cannot write {folder}: {error.strerror}.") from error


def _prepared(store: Store, path: ComputePath) -> Path | None:
    checkpoint = store.checkpoint
    if path.engine == "onnx":
        require_onnx_runtime()
        return store.folder("exports", path.precision, lambda folder: _export(checkpoint, folder, path))
    if path.precision in ("int8", "int4"):
        job = "torch.calibration:write_profiles"
        return store.folder("calibrations", "inputs", lambda folder: run_in_child(job, checkpoint, folder))
    return None


def _export(checkpoint: Path, folder: Path, path: ComputePath) -> None:
    log.info("Exporting in %s", path.precision)
    run_in_child("onnx.export.folder:write_folder", checkpoint, folder, path.precision)


def _verdict(store: Store, path: ComputePath, options: EngineOptions, machine: str) -> Verdict:
    def fill(folder: Path) -> None:
        verdict = _check(store.checkpoint, _prepared(store, path), path, options)
        (folder / VERDICT).write_text(verdict.model_dump_json())

    return Verdict(**json.loads((store.folder("checks", f"{path}-{machine}", fill) / VERDICT).read_bytes()))


def _check(checkpoint: Path, prepared: Path | None, path: ComputePath, options: EngineOptions) -> Verdict:
    log.info("Checking %s against fp32", path)
    verdict: Verdict = run_in_child("preparation.gate:check", checkpoint, prepared, path.applied_to(options))
    return verdict


def _accepts(path: ComputePath, verdict: Verdict) -> bool:
    if verdict.passes:
        log.info("%s passed its check against fp32: %s", path, verdict)
    else:
        log.warning("%s failed its check against fp32: %s. Taking the next precision up.", path, verdict)
    return verdict.passes
