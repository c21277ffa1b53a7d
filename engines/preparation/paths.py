"""The engines and precisions that suit this machine, fastest first."""

from typing import Literal, NamedTuple

from sightserve.engines import processor
from sightserve.engines.errors import StartupError
from sightserve.engines.extras import has_onnx_runtime
from sightserve.engines.options import EngineOptions, Precision


class ComputePath(NamedTuple):
    engine: Literal["torch", "onnx"]
    precision: Precision

    def __str__(self) -> str:
        return f"{self.engine}-{self.precision}"

    def applied_to(self, options: EngineOptions) -> EngineOptions:
        return options.model_copy(update=self._asdict())


class Gpu(NamedTuple):
    has_bf16: bool


def candidates(options: EngineOptions, gpu: Gpu | None) -> list[ComputePath]:
    """Only the last can be taken without a check: it is what was asked for, or else fp32."""
    engine, precision = options.engine, options.precision
    if (engine, precision) == ("onnx", "bf16"):
        raise StartupError("The ONNX engine runs fp32, int8 and int4. For bf16, use --engine torch.")
    has_onnx = engine == "onnx" or has_onnx_runtime()
    is_fast = {
        ComputePath("torch", "int8"): not gpu and processor.has_wide_int8(),
        # Without VNNI its sums may saturate, which the check will show.
        ComputePath("onnx", "int8"): not gpu and has_onnx,
        ComputePath("torch", "bf16"): gpu.has_bf16 if gpu else processor.has_bf16(),
        ComputePath("torch", "fp32"): True,
        ComputePath("onnx", "fp32"): engine == "onnx",
        ComputePath("torch", "int4"): precision == "int4" and not gpu and processor.has_wide_int8(),
        ComputePath("onnx", "int4"): False,
    }
    paths = [path for path in is_fast if engine in ("auto", path.engine)]
    if precision != "auto":
        paths = [path for path in paths if path.precision == precision]
        return [next((path for path in paths if is_fast[path]), paths[-1])]
    # One engine for each precision: a model that int8 spoils on one is not worth exporting for the other.
    fastest = {path.precision: path for path in reversed(paths) if is_fast[path]}
    return [path for path in paths if path in fastest.values()]
