"""The engines and precisions that suit this machine, fastest first."""

from typing import Literal, NamedTuple

from sightserve.engines import processor
from sightserve.engines.errors import StartupError
from sightserve.engines.extras import has_onnx_runtime
from sightserve.engines.options import EngineOptions, Precision


class ComputePath(NamedTuple):
    engine: Literal["torch", "onnx"]
    precision: Precision
    device: Literal["cpu", "cuda"] = "cpu"

    def __str__(self) -> str:
        return f"{self.engine}-{self.precision}"

    @property
    def activations(self) -> Literal["fp32", "fp16"]:
        """Of an ONNX export."""
        return "fp16" if self.device == "cuda" or self.precision == "fp16" else "fp32"

    def applied_to(self, options: EngineOptions) -> EngineOptions:
        return options.model_copy(update=self._asdict())


class Gpu(NamedTuple):
    has_bf16: bool


def candidates(options: EngineOptions, gpu: Gpu | None) -> list[ComputePath]:
    """Only the last can be taken without a check: it is what was asked for, or else fp32."""
    engine, precision = options.engine, options.precision
    if (engine, precision) == ("onnx", "bf16"):
        raise StartupError("The ONNX engine runs fp32, fp16, int8 and int4. For bf16, use --engine torch.")
    has_onnx = engine == "onnx" or has_onnx_runtime()
    is_fast = {
        ComputePath("torch", "int8"): not gpu and processor.has_wide_int8(),
        # Without VNNI its sums may saturate, which the check will show.
        ComputePath("onnx", "int8"): not gpu and has_onnx,
        ComputePath("torch", "bf16"): gpu.has_bf16 if gpu else processor.has_bf16(),
        ComputePath("torch", "fp16"): precision == "fp16" or bool(gpu and not gpu.has_bf16),
        ComputePath("onnx", "fp16"): bool(gpu) and engine == "onnx",
        ComputePath("torch", "fp32"): True,
        ComputePath("onnx", "fp32"): engine == "onnx",
        ComputePath("torch", "int4"): precision == "int4" and not gpu and processor.has_wide_int8(),
        ComputePath("onnx", "int4"): False,
    }
    paths = [path for path in is_fast if engine in ("auto", path.engine)]
    if precision != "auto":
        paths = [path for path in paths if path.precision == precision]
        return [_placed(next((path for path in paths if is_fast[path]), paths[-1]), gpu)]
    # One engine for each precision: a model that int8 spoils on one is not worth exporting for the other.
    fastest = {path.precision: path for path in reversed(paths) if is_fast[path]}
    return [_placed(path, gpu) for path in paths if path in fastest.values()]


def _placed(path: ComputePath, gpu: Gpu | None) -> ComputePath:
    """ONNX Runtime has no attention in fp32 on CUDA."""
    return path._replace(device="cuda") if gpu and path != ComputePath("onnx", "fp32") else path
