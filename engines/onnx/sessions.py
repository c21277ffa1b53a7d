"""ONNX Runtime sessions, opened as a config's `session_options` ask."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from sightserve.engines.errors import StartupError
from sightserve.engines.onnx.config import Graph, refusal

Array = NDArray[Any]
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

_DTYPES = {"float": "f4", "float16": "f2", "double": "f8", "int32": "i4", "int64": "i8", "bool": "?"}
_ATTRIBUTES = {
    "intra_op_num_threads": "intra_op_num_threads",
    "inter_op_num_threads": "inter_op_num_threads",
    "log_severity_level": "log_severity_level",
    "log_verbosity_level": "log_verbosity_level",
    "enable_cpu_mem_arena": "enable_cpu_mem_arena",
    "enable_mem_pattern": "enable_mem_pattern",
    "log_id": "logid",
}
# Older configs have keys of their own for what are now plain config entries.
_OLD_ENTRIES = {
    "disable_cpu_ep_fallback": "session.disable_cpu_ep_fallback",
    "disable_quant_qdq": "session.disable_quant_qdq",
    "enable_quant_qdq_cleanup": "session.enable_quant_qdq_cleanup",
    "use_env_allocators": "session.use_env_allocators",
}
_UNSAFE = (
    "custom_ops_library",
    "ep_context",
    "ep.context",
    "session.optimized_model",
    "session.model_external",
)


class Session:
    def __init__(self, folder: Path, graph: Graph, key: str, device: str | None) -> None:
        """`key` is the graph's place in the config. A `device` overrides the providers that it names."""
        self.key = key
        settings = dict(graph.session_options or {})
        providers = _providers(
            settings.pop("provider_options", []), device, f"{key}.session_options.provider_options"
        )
        options = _options(settings, f"{key}.session_options")
        if not (folder / graph.filename).is_file():
            raise refusal(f"{key}.filename", f"there is no file {graph.filename}")
        try:
            self.runtime = ort.InferenceSession(
                folder / graph.filename, options, providers, enable_fallback=0
            )
        except Exception as error:  # the runtime's errors share no base class
            raise StartupError(f"ONNX Runtime cannot load {graph.filename}: {error}") from error
        # A provider that fails to start is replaced by the CPU without an error.
        if self.runtime.get_providers()[0] != providers[0][0]:
            raise StartupError(f"{graph.filename} was to run on {providers[0][0]}, which did not start.")
        self.device = "cuda" if providers[0][0] == CUDA else "cpu"
        self.inputs = {value.name: value for value in self.runtime.get_inputs()}
        self.outputs = [value.name for value in self.runtime.get_outputs()]
        self.run_options = ort.RunOptions()
        for name, value in (graph.run_options or {}).items():
            self.run_options.add_run_config_entry(name, value)
        self.dtypes = {name: self._dtype(name) for name in self.inputs}

    def conform(self, name: str, array: Array) -> Array:
        return np.asarray(array, self.dtypes[name], order="C")

    def _dtype(self, name: str) -> np.dtype[Any]:
        kind = self.inputs[name].type.removeprefix("tensor(").removesuffix(")")
        if kind not in _DTYPES:
            raise refusal(f"{self.key}.inputs", f"'{name}' has the type {kind}, which is not supported")
        return np.dtype(_DTYPES[kind])


def has_cuda() -> bool:
    """The GPU wheel lists the provider whether or not there is a device."""
    return CUDA in ort.get_available_providers() and Path("/dev/nvidiactl").exists()


def _providers(listed: Any, device: str | None, key: str) -> list[tuple[str, dict[str, str]]]:
    if not (isinstance(listed, list) and all(isinstance(entry, dict) for entry in listed)):
        raise refusal(key, "it should be a list of objects")
    available = {_short(name): name for name in ort.get_available_providers()}
    named = {_short(name): options for entry in listed for name, options in entry.items()}
    if device:
        named = {device: named.get(device, {})}
    for name, options in named.items():
        if name not in available:
            raise refusal(key, f"this ONNX Runtime has no provider '{name}'")
        if str(options.get("enable_cuda_graph", "0")) != "0":
            raise refusal(f"{key}.enable_cuda_graph", "steps vary in shape")
    return [(available[name], options) for name, options in (named | {"cpu": named.get("cpu", {})}).items()]


def _short(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


def _options(settings: dict[str, Any], key: str) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.enable_mem_pattern = False  # a pattern is kept for each shape, and steps vary in shape
    # Each session has its own threads, which would otherwise spin on while the next stage needs the cores.
    entries = {"session.force_spinning_stop": "1"}
    if isinstance(settings.get("config_entries"), dict):
        settings = settings.pop("config_entries") | settings
    for name, value in settings.items():
        if name.startswith(_UNSAFE) and value:
            raise refusal(f"{key}.{name}", "a model folder may not load native code or name other files")
        try:
            if name in _ATTRIBUTES:
                setattr(options, _ATTRIBUTES[name], value)
            elif name == "graph_optimization_level":
                options.graph_optimization_level = ort.GraphOptimizationLevel.__members__[value]
            elif name == "enable_profiling":
                options.enable_profiling, options.profile_file_prefix = True, Path(value).name
            elif name in _OLD_ENTRIES:
                entries[_OLD_ENTRIES[name]] = str(int(value))
            elif isinstance(value, str):
                entries[name] = value
            elif not name.startswith(_UNSAFE):
                raise TypeError
        except (TypeError, KeyError, ValueError) as error:
            raise refusal(f"{key}.{name}", f"{value!r} is not a valid value") from error
    for name, value in entries.items():
        options.add_session_config_entry(name, value)
    return options
