"""Which narrow number formats this machine's CPU multiplies natively."""

import functools
import platform
from pathlib import Path


@functools.cache
def _flags() -> frozenset[str]:
    description = Path("/proc/cpuinfo")
    return frozenset(description.read_text().split()) if description.exists() else frozenset()


def has_bf16() -> bool:
    return bool(_flags() & {"avx512_bf16", "amx_bf16"})


def has_int8() -> bool:
    """Without a dot-product instruction, x86 sums int8 products in 16 bits, where they saturate."""
    is_apple_silicon = platform.machine() == "arm64"
    return is_apple_silicon or bool(_flags() & {"avx512_vnni", "avx_vnni", "asimddp"})
