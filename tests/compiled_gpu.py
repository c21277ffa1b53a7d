"""Takes the CUDA runner through Phi's shapes with Triton's real compiler and no GPU. Prints what was built.

    python compiled_gpu.py CAPABILITY PRECISION

Its tensors are on torch's meta device, which refuses to mix with the host's or to show a value. So this
fails wherever the runner would use a tensor on the wrong device, or wait for a result.
"""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from simulated_gpu import SimulatedDevice
from triton.backends.compiler import GPUTarget

from sightserve.engines.families.phi3 import Phi3
from sightserve.engines.options import EngineOptions
from sightserve.engines.runner import Row
from sightserve.engines.torch import networks
from sightserve.engines.torch.cuda.runner import CudaRunner
from sightserve.engines.torch.weights import Weights

CONFIG = {
    **{"vocab_size": 32064, "hidden_size": 3072, "num_attention_heads": 32, "num_hidden_layers": 2},
    **{"max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "tie_word_embeddings": True},
}
SHAPES = {
    **{"embed_tokens": (32064, 3072), "qkv_proj": (9216, 3072), "o_proj": (3072, 3072)},
    **{"gate_up_proj": (16384, 3072), "down_proj": (3072, 8192)},
}


class Shapes(Weights):
    def __init__(self, _):
        pass

    def __contains__(self, name):
        return name.endswith(".weight") and name.split(".")[-2] in SHAPES

    def __getitem__(self, name):
        return torch.empty(SHAPES.get(name.split(".")[-2], 3072), device="meta")

    def progress(self, _):
        return nullcontext()


class Recording(SimulatedDevice):
    def record(self, work):
        work()
        return super().record(work)


def main(capability, precision):
    target, built, launch = GPUTarget("cuda", int(capability), 32), {}, triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )

    def compile_only(function, *arguments, **options):
        kernel = launch(function, *arguments, **options | {"warmup": True})
        built[kernel.hash] = kernel

    triton.JITFunction.run, networks.Weights = compile_only, Shapes
    torch.Tensor.cpu, torch.allclose = (lambda tensor: tensor), (lambda *_, **__: True)  # for the proof
    device = Recording("meta", num_processors=132, free_bytes=4 << 30)
    device.has_tensor_cores = int(capability) >= 80
    runner = CudaRunner(Phi3(Path(), CONFIG), EngineOptions(precision=precision), device)
    at_start = dict(built)
    del torch.Tensor.cpu
    for rows in (
        [Row(0, 0, [5] * 771, 0, [(3, np.zeros((757, 3072), np.float32))])],
        [Row(0, 771, [5], 1)],
        [Row(slot, 0, [5] * 7, 1) for slot in range(1, 4)],
        [Row(slot, 0, [5], 1) for slot in range(4, 67)],
        [Row(slot, 0, [5] * 33, 1) for slot in range(67, 80)],
    ):
        runner.run(rows)
    report = {
        "at_start": [kernel.name for kernel in at_start.values()],
        "later": [kernel.name for key, kernel in built.items() if key not in at_start],
        "shared_bytes": max(kernel.metadata.shared for kernel in built.values()),
        "replays": device.num_replays,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
