"""Room for long messages that is used again, since fresh pages cost more than filling them."""

import mmap
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from threading import Lock

import numpy as np

from .link import room

LEAST_BYTES = 32768  # a shorter message gains nothing
HEAD_BYTES = 64  # before each message, for an arena's use
_TRIM_SECONDS = 2.0


@dataclass(slots=True)
class Block:
    start: int
    stop: int
    size: int  # of its message
    array: "weakref.ref[object]"  # every view of the message keeps this alive
    loans: int = 0


class Pool:
    """Any thread may use it. Only the pages in use take memory."""

    _FORGET = mmap.MADV_DONTNEED

    def __init__(self, size: int, fd: int = -1) -> None:
        self._pages = mmap.mmap(fd, size, mmap.MAP_PRIVATE if fd < 0 else mmap.MAP_SHARED)
        self._blocks: list[Block] = []  # in the order of their places
        self._lock = Lock()
        self._touched = self._needed = 0  # how far blocks have reached: ever, and since the trim
        self._next_trim = 0.0

    def allocate(self, size: int) -> memoryview:
        """At the lowest free place, which is the likeliest to be in the cache. If there is none,
        the room comes from the heap."""
        return self._new_block(size) or room(size)

    def trim(self, wholly: bool = False) -> None:
        """Gives back the pages that have not been needed for a while, or `wholly` all that are not
        now. Call it now and then."""
        if (now := time.monotonic()) < self._next_trim and not wholly:
            return
        with self._lock:
            while self._blocks and self._is_free(self._blocks[-1]):
                self._blocks.pop()
            kept = max(0 if wholly else self._needed, self._blocks[-1].stop if self._blocks else 0)
            kept += -kept % mmap.PAGESIZE
            if kept < self._touched:
                with suppress(OSError):  # as for locked pages, or in some sandboxes
                    self._pages.madvise(self._FORGET, kept, len(self._pages) - kept)
            self._touched, self._needed, self._next_trim = kept, 0, now + _TRIM_SECONDS

    def _new_block(self, size: int) -> memoryview | None:
        if size < LEAST_BYTES:
            return None
        length = HEAD_BYTES + size + -size % HEAD_BYTES
        with self._lock:
            start, index, blocks = 0, 0, self._blocks
            while index < len(blocks) and blocks[index].start - start < length:
                if self._is_free(blocks[index]):
                    del blocks[index]
                else:
                    start, index = blocks[index].stop, index + 1
            if (stop := start + length) > len(self._pages):
                return None
            self._pages[start : start + HEAD_BYTES] = bytes(HEAD_BYTES)
            array = np.frombuffer(self._pages, np.uint8, size, start + HEAD_BYTES)
            blocks.insert(index, Block(start, stop, size, weakref.ref(array)))
            self._needed, self._touched = max(self._needed, stop), max(self._touched, stop)
        return array.data

    def _is_free(self, block: Block) -> bool:
        return block.array() is None
