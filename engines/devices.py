"""Finding out whether to compute on a GPU, without loading a library where there is plainly none."""

import logging

from sightserve.engines import processor
from sightserve.engines.errors import StartupError
from sightserve.engines.extras import has_onnx_runtime, require_onnx_runtime
from sightserve.engines.options import EngineOptions
from sightserve.engines.preparation.paths import Gpu

log = logging.getLogger(__name__)


def find_gpu(options: EngineOptions) -> Gpu | None:
    if options.device == "cpu" or (options.device == "auto" and not processor.may_have_gpu()):
        return None
    if not (gpu := _usable_gpu(options)):
        log.warning("Running on the CPU: there is a GPU driver, but the engine finds no CUDA device.")
    return gpu


def _usable_gpu(options: EngineOptions) -> Gpu | None:
    if options.engine == "onnx" or (options.engine == "auto" and options.precision in ("int8", "int4")):
        if options.device == "auto" and not has_onnx_runtime():
            return None
        require_onnx_runtime()
        from sightserve.engines.onnx.runner import runs_on_cuda

        return Gpu(has_bf16=False) if runs_on_cuda(options) else None
    import torch

    if torch.cuda.is_available():
        return Gpu(torch.cuda.is_bf16_supported(False))
    if options.device == "cuda":
        raise StartupError(
            "--device cuda was asked for, but torch finds no CUDA device: "
            "check the NVIDIA driver and that torch is a CUDA build, or use --device cpu."
        )
    return None
