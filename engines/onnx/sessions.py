"""ONNX Runtime sessions, opened as a config's `session_options` ask."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from sightserve.engines.cores import thread_limit
from sightserve.engines.errors import StartupError
from sightserve.engines.onnx import cuda
from sightserve.engines.onnx.config import Graph, refusal
from sightserve.engines.onnx.cuda import CUDA
from sightserve.engines.onnx.tensors import Array, Device

CPU = "CPUExecutionProvider"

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
# Settings that name a file, write one, load native code or give an address in memory. Each release brings
# more, so they are known by their words.
_UNSAFE = re.compile(
    r"(?<![a-z])(file(name|path)?|paths?|dir|folder|root|lib(rary)?|dump|profiling|compute_stream)(?![a-z])"
    r"|ep[._]context|optimized_model|model_external|gpu_external|cache_enable|model_format|moe\.offload"
    r"|debug_layout|partitioning_settings",
    re.IGNORECASE,
)
_FATAL = 4  # errors reach us as exceptions, which the runtime would also log


class Session:
    def __init__(self, folder: Path, graph: Graph, key: str, device: str | None) -> None:
        """`key` is the graph's place in the config. A `device` overrides the providers that it names."""
        self.key = key
        settings = dict(graph.session_options or {})
        providers = _providers(
            settings.pop("provider_options", []), device, f"{key}.session_options.provider_options"
        )
        if is_on_cuda := providers[0][0] == CUDA:
            cuda.load_libraries()
            providers[0] = CUDA, cuda.PROVIDER_DEFAULTS | providers[0][1]
            settings |= cuda.SESSION_ENTRIES
        options = _options(settings, f"{key}.session_options")
        _refuse_unsafe(graph.run_options or {}, f"{key}.run_options")
        ort.set_default_logger_severity(_FATAL)
        if not (folder / graph.filename).is_file():
            raise refusal(f"{key}.filename", f"there is no file {graph.filename}")
        try:
            self.runtime = ort.InferenceSession(
                folder / graph.filename, options, providers, enable_fallback=0
            )
        except Exception as error:  # the runtime's errors share no base class
            if re.search("escapes model directory|Absolute path not allowed", str(error), re.IGNORECASE):
                raise StartupError(
                    f"{graph.filename} keeps weights outside its folder: copy them in, without links."
                ) from error
            if re.search("CUDA failure|CUDNN failure|CUBLAS failure", str(error)):
                raise _did_not_start(CUDA) from error
            raise StartupError(f"ONNX Runtime cannot load {graph.filename}: {error}") from error
        # A provider that fails to start is replaced by the CPU without an error.
        if self.runtime.get_providers()[0] != providers[0][0]:
            raise _did_not_start(providers[0][0])
        if is_on_cuda:
            cuda.refuse_fallback(self.runtime, graph.filename)
        self.device = _device_of(*providers[0])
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


def _device_of(provider: str, options: dict[str, str]) -> Device | None:
    """None for a provider that takes and gives the host's memory."""
    return Device("cuda", int(options.get("device_id", 0))) if provider == CUDA else None


def _did_not_start(provider: str) -> StartupError:
    return StartupError(
        f"ONNX Runtime could not start {provider.removesuffix('ExecutionProvider')}: "
        "install the driver and libraries that its version needs, or use --device cpu."
    )


def _refuse_unsafe(settings: dict[str, Any], key: str) -> None:
    for name, value in settings.items():
        if value and _UNSAFE.search(name):
            raise refusal(f"{key}.{name}", "a model folder may not load native code, or name or write files")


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
        _refuse_unsafe(options, key)
        if str(options.get("enable_cuda_graph", "0")) != "0":
            raise refusal(f"{key}.enable_cuda_graph", "steps vary in shape")
    return [(available[name], options) for name, options in (named | {"cpu": named.get("cpu", {})}).items()]


def _short(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


def _options(settings: dict[str, Any], key: str) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL
    options.enable_mem_pattern = False  # a pattern is kept for each shape, and steps vary in shape
    # Each session has its own threads, which would otherwise spin on while the next stage needs the cores.
    entries = {"session.force_spinning_stop": "1"}
    entries["session.load_model_format"] = "ONNX"  # or a file's name could choose the runtime's other parser
    if isinstance(settings.get("config_entries"), dict):
        settings = settings.pop("config_entries") | settings
    _refuse_unsafe(settings, key)
    for name, value in settings.items():
        if _UNSAFE.search(name):
            continue  # it is switched off
        try:
            if name in _ATTRIBUTES:
                setattr(options, _ATTRIBUTES[name], value)
            elif name == "graph_optimization_level":
                options.graph_optimization_level = ort.GraphOptimizationLevel.__members__[value]
            elif name in _OLD_ENTRIES:
                entries[_OLD_ENTRIES[name]] = str(int(value))
            elif isinstance(value, str):
                entries[name] = value
            else:
                raise TypeError
        except (TypeError, KeyError, ValueError) as error:
            raise refusal(f"{key}.{name}", f"{value!r} is not a valid value") from error
    for name, value in entries.items():
        options.add_session_config_entry(name, value)
    if limit := thread_limit():  # a folder may ask for fewer; 0 would mean the whole machine's
        options.intra_op_num_threads = min(options.intra_op_num_threads or limit, limit)
    return options
