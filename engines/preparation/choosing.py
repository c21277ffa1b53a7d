"""Gets a checkpoint ready on the fastest path that it has earned."""

import json
import logging
import shutil
from pathlib import Path

from sightserve.engines import processor
from sightserve.engines.errors import StartupError
from sightserve.engines.extras import has_onnx_runtime, require_onnx_runtime
from sightserve.engines.families import family_of
from sightserve.engines.memory import MemoryShortage, require_room
from sightserve.engines.model_files import is_onnx_folder, num_layer_weights, stored_precision
from sightserve.engines.options import EngineOptions
from sightserve.engines.preparation.child import run_in_child
from sightserve.engines.preparation.paths import ComputePath, Gpu, candidates
from sightserve.engines.preparation.store import Store
from sightserve.engines.preparation.verdicts import Verdict
from sightserve.engines.whole_folders import make_whole

VERDICT = "verdict.json"
NO_FP32_ON_CUDA = "ONNX Runtime has no attention in fp32 on CUDA"
WEIGHT_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "int8": 1, "int4": 0.5}

log = logging.getLogger(__name__)


def prepare(checkpoint: Path, options: EngineOptions, gpu: Gpu | None) -> tuple[Path | None, EngineOptions]:
    """What the chosen path needs besides the checkpoint, and the options with that path filled in."""
    family_of(checkpoint)  # a model we cannot run fails here, at once
    store = Store(checkpoint, options.data_dir)
    *on_trial, last = candidates(options, gpu)
    machine = "cuda" if gpu else processor.signature()
    for path in on_trial:
        if not gpu:
            _require_room(checkpoint, path)
        try:
            is_own_type = path.precision == stored_precision(checkpoint)
            if is_own_type or _accepts(path, _verdict(store, path, options, machine)):
                return _prepared(store, path), path.applied_to(options)
        except MemoryShortage:
            raise
        except StartupError as error:
            log.warning("%s could not be checked: %s Taking the next precision up.", path, error)
    if last.device == "cpu":
        _allow_cpu(options)
        if gpu:
            log.warning("Running on the CPU: %s.", NO_FP32_ON_CUDA)
        _require_room(checkpoint, last)
    return _prepared(store, last), last.applied_to(options)


def export(checkpoint: Path, folder: Path, options: EngineOptions) -> None:
    if is_onnx_folder(checkpoint):
        raise StartupError(f"{checkpoint} is already an ONNX model.")
    family_of(checkpoint)
    gpu = Gpu(has_bf16=False) if options.device == "cuda" else None
    if gpu and options.precision == "auto":  # the widest that CUDA runs, so there is nothing to check
        options = options.model_copy(update={"precision": "fp16"})
    *on_trial, last = candidates(options.model_copy(update={"engine": "onnx"}), gpu)
    if last.device == "cpu":
        _allow_cpu(options)

    def fill(partial: Path) -> None:
        for path in on_trial:
            if not has_onnx_runtime():
                raise StartupError("Checking int8 needs sightserve[cpu]. Install it, or name a --precision.")
            _export(checkpoint, partial, path)
            if _accepts(path, _check(checkpoint, partial, path, options)):
                return
            shutil.rmtree(partial)
            partial.mkdir()
        _export(checkpoint, partial, last)

    try:
        if not make_whole(folder.resolve(), fill):
            raise StartupError(f"{folder} already exists and is not an empty folder.")
    except OSError as error:
        raise StartupError(f"Cannot write {folder}: {error.strerror}. Name another folder.") from error


def _allow_cpu(options: EngineOptions) -> None:
    if options.device == "cuda":
        raise StartupError(
            f"{NO_FP32_ON_CUDA}. Use --precision fp16, --device cpu, or for fp32 on a GPU --engine torch."
        )


def _require_room(checkpoint: Path, path: ComputePath) -> None:
    require_room(num_layer_weights(checkpoint) * WEIGHT_BYTES[path.precision], path.precision)


def _prepared(store: Store, path: ComputePath) -> Path | None:
    checkpoint = store.checkpoint
    if path.engine == "onnx":
        require_onnx_runtime()
        name = f"{path.precision}-{path.activations}".removesuffix("-fp32")
        return store.folder("exports", name, lambda folder: _export(checkpoint, folder, path))
    if path.precision in ("int8", "int4"):
        job = "torch.calibration:write_profiles"
        return store.folder("calibrations", "inputs", lambda folder: run_in_child(job, checkpoint, folder))
    return None


def _export(checkpoint: Path, folder: Path, path: ComputePath) -> None:
    _require_room(checkpoint, path)
    log.info("Exporting in %s", path.precision)
    run_in_child("onnx.export.folder:write_folder", checkpoint, folder, path.precision, path.activations)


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
