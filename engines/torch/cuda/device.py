"""The few calls that need a real GPU."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from sightserve.engines.errors import StartupError

Work = Callable[[], Tensor]


class Device:
    def __init__(self, kernels_dir: Path) -> None:
        os.environ.setdefault("TRITON_CACHE_DIR", str(kernels_dir))  # rather than in a read-only home
        try:
            triton.runtime.driver.active.get_current_target()  # builds Triton's own launcher
        except Exception as error:
            raise StartupError(
                "Triton could not start. It needs the driver's library, a data folder that it can write, "
                f"and a C compiler with Python's headers (on Debian, gcc and python3-dev): {error}"
            ) from error
        self.place = torch.device("cuda")
        properties = torch.cuda.get_device_properties()
        self.num_processors = properties.multi_processor_count
        self.has_tensor_cores = properties.major >= 8  # that Triton would use
        self._graph_memory = torch.cuda.graph_pool_handle()
        # cuDNN's attention builds a plan for each new number of tiles, which a request would wait for.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def free_bytes(self) -> int:
        """Not counting what torch keeps from earlier work, since the same work will need it again."""
        return torch.cuda.mem_get_info()[0]

    def staged(self, array: NDArray[Any]) -> Tensor:
        """A copy in pinned memory, from which the GPU can fetch it without anyone's waiting."""
        return torch.from_numpy(np.require(array, requirements="W")).pin_memory()

    def wait(self) -> None:
        torch.cuda.synchronize()

    def record(self, work: Work) -> Work:
        """The same kernels on the same memory, in one launch. A result lasts until anything is replayed."""
        work()  # kernels cannot be compiled while a graph is recorded
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._graph_memory):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
