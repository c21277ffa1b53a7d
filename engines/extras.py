"""Whether the optional libraries are installed, and which extra would put things right."""

import importlib.metadata
import importlib.util
import logging

from sightserve.engines.errors import StartupError

_WHEELS = {"cpu": "onnxruntime", "gpu": "onnxruntime-gpu"}
_REMOVAL = f"`pip uninstall {' '.join(_WHEELS.values())}`"
_EITHER = "sightserve[cpu] or sightserve[gpu]"

log = logging.getLogger(__name__)


def has_av() -> bool:
    """PyAV, of the `media` extra, which reads sound and video."""
    return importlib.util.find_spec("av") is not None


def has_onnx_runtime() -> bool:
    spec = importlib.util.find_spec("onnxruntime")
    return bool(spec and spec.origin)  # an emptied folder can still be imported


def require_onnx_runtime() -> None:
    extras = _installed()
    if not has_onnx_runtime():
        # Removing one of two wheels takes the other's files too, and pip still counts that one as there.
        remedy = f"Run {_REMOVAL}, then install" if extras else "Install"
        raise StartupError(f"The ONNX engine needs ONNX Runtime. {remedy} {_EITHER}.")
    if len(extras) > 1:  # the later one may well work
        log.warning(
            "ONNX Runtime's two wheels overwrite each other. Run %s, then install %s.", _REMOVAL, _EITHER
        )


def remedy_for_onnx_without_cuda() -> str:
    extras = _installed()
    if "cpu" not in extras:
        return "check the NVIDIA driver"
    cause = "its CPU and GPU wheels overwrite each other" if "gpu" in extras else "this is its CPU wheel"
    return f"{cause}, so run {_REMOVAL} and install sightserve[gpu]"


def _installed() -> list[str]:
    return [extra for extra, wheel in _WHEELS.items() if any(importlib.metadata.distributions(name=wheel))]
