"""Memory for residuals and momenta, in huge pages where the system has them.

A partition's array is too small to get such pages by itself, and without them a kernel waits for
its addresses to be translated. In a server's heap, it would also cut the room for messages into
small holes.
"""

import mmap
import weakref
from contextlib import suppress
from threading import RLock

import numpy as np

from .dtypes import Floats

_LEAST_BYTES, _SLAB_BYTES = 65536, 256 << 20


class _Slabs:
    """Arrays are cut from a slab one after another. Each gives its own pages back."""

    def __init__(self) -> None:
        self._slab: mmap.mmap | None = None
        self._used = 0
        self._lock = RLock()

    def zeros(self, size: int) -> Floats:
        if 4 * size < _LEAST_BYTES:
            return np.zeros(size, np.float32)
        length = 4 * size + -4 * size % mmap.PAGESIZE
        with self._lock:
            if self._slab is None or self._used + length > len(self._slab):
                self._slab, self._used = _new_slab(max(length, _SLAB_BYTES)), 0
            slab, start, self._used = self._slab, self._used, self._used + length
        array = np.frombuffer(slab, np.float32, size, start)
        weakref.finalize(array, _advise, slab, mmap.MADV_DONTNEED, start, length).atexit = False
        return array


def _new_slab(length: int) -> mmap.mmap:
    slab = mmap.mmap(-1, length, mmap.MAP_PRIVATE)
    _advise(slab, mmap.MADV_HUGEPAGE, 0, length)
    return slab


def _advise(slab: mmap.mmap, advice: int, start: int, length: int) -> None:
    with suppress(OSError):  # a system may have no huge pages, and may have locked all pages
        slab.madvise(advice, start, length)


zeros = _Slabs().zeros
