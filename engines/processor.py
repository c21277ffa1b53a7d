"""What this machine computes natively."""

import functools
import platform
import re
import zlib
from pathlib import Path


@functools.cache
def _flags() -> frozenset[str]:
    description = Path("/proc/cpuinfo")
    text = description.read_text() if description.exists() else ""
    return frozenset(" ".join(re.findall(r"^(?:flags|Features)\s*:(.*)", text, re.MULTILINE)).split())


def signature() -> str:
    """Tells apart processors on which the same low precision might round differently."""
    return f"{platform.machine()}-{zlib.crc32(' '.join(sorted(_flags())).encode()):08x}"


def has_bf16() -> bool:
    return bool(_flags() & {"avx512_bf16", "amx_bf16"})


def has_wide_int8() -> bool:
    """The instruction and the registers that the torch engine's int8 kernels are shaped for."""
    return "avx512_vnni" in _flags()


def may_have_gpu() -> bool:
    """Whether there is a driver of NVIDIA's, of AMD's, or of Windows under WSL."""
    return any(Path("/dev", device).exists() for device in ("nvidiactl", "kfd", "dxg"))
