"""Stands in for the few calls that need a GPU, so that all the rest of the CUDA path runs on a CPU."""

import torch

from sightserve.engines.torch.cuda.device import Device


class SimulatedDevice(Device):
    has_tensor_cores = True

    def __init__(self, place="cpu", num_processors=1, free_bytes=8 << 20):
        self.place, self.num_processors, self._free_bytes = torch.device(place), num_processors, free_bytes
        self.num_replays, self._last_result = 0, None

    def free_bytes(self):
        return self._free_bytes

    def staged(self, array):
        return torch.tensor(array)

    def wait(self):
        pass

    def record(self, work):
        def replay():
            self.num_replays += 1
            if self._last_result is not None:
                self._last_result.fill_(torch.nan)  # graphs share their memory
            self._last_result = work()
            return self._last_result

        return replay
