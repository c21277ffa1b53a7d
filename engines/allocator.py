"""Tuning glibc's malloc for a process that computes. Elsewhere these do nothing."""

import ctypes
import platform

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


def reuse_large_buffers() -> None:
    """Or each large activation goes back to the system and is faulted in again, which doubles a tile's time.

    Call it after loading: buffers of passing weights would leave gigabytes of holes between lasting ones.
    """
    if _LIBC:
        _LIBC.mallopt(_MMAP_THRESHOLD, 32 << 20)  # the most that every version accepts
        _LIBC.mallopt(_TRIM_THRESHOLD, 256 << 20)


def release_free_pages() -> None:
    """Lasting things such as cached embeddings land between passing buffers, and keep their holes apart."""
    if _LIBC:
        _LIBC.malloc_trim(0)
