"""Numba's cache of compiled code, made safe against interruptions and other processes."""

from contextlib import suppress
from typing import Any

from numba.core.caching import IndexDataCacheFile

_UNCHECKED: Any = IndexDataCacheFile  # which has no annotations


class _CheckedFiles(IndexDataCacheFile):
    """Numba's index names a numbered file before that is written, so it may hold older code or another's.

    Here each file says what it holds, and whatever is wrong or damaged is compiled again.
    """

    def save(self, key: Any, data: Any) -> None:
        with suppress(OSError):  # a full disk costs only the next start's time
            _UNCHECKED.save(self, key, (self._version, key, data))

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # a damaged pickle can raise anything
            version, stored_key, data = _UNCHECKED.load(self, key)
            if (version, stored_key) == (self._version, key):
                return data
        return None

    def _load_index(self) -> Any:
        with suppress(Exception):
            return _UNCHECKED._load_index(self)
        return {}


def with_checked_cache(function: Any) -> Any:
    """For what `njit(cache=True)` gives."""
    function._cache._cache_file.__class__ = _CheckedFiles
    return function
