"""Memory in which a process makes its messages, so that others on its host read them in place.

Each block begins with a flag for each loan. A reader clears its own when it drops its last view of
the message, so giving a block back takes no message.
"""

import mmap
import os
import weakref
from typing import NamedTuple

import numpy as np

from .._errors import JobError
from .link import Bytes
from .pool import HEAD_BYTES, LEAST_BYTES, Block, Pool

_ARENA_BYTES = 12 << 20  # more gains no speed, since the messages would leave the cache
_NO_LOANS = bytes(HEAD_BYTES)


class Loan(NamedTuple):
    start: int  # of the block
    flag: int


class Arena(Pool):
    """It has no name in any folder, and goes once no process has a view of it."""

    _FORGET = mmap.MADV_REMOVE

    def __init__(self) -> None:
        self.fd = os.memfd_create("bpscompress")
        weakref.finalize(self, os.close, self.fd).atexit = False
        os.ftruncate(self.fd, _ARENA_BYTES)
        super().__init__(_ARENA_BYTES, self.fd)

    def placed(self, data: Bytes) -> Bytes:
        """The message as one that can be lent, if there is room for that."""
        if self._block_of(data) or not (copy := self._new_block(len(data))):
            return data
        copy[:] = data
        return copy

    def lend(self, data: Bytes) -> Loan | None:
        """One thread makes all loans."""
        if (block := self._block_of(data)) is None or block.loans == HEAD_BYTES:
            return None
        self._pages[block.start + block.loans] = 1
        block.loans += 1
        return Loan(block.start, block.loans - 1)

    def _block_of(self, data: Bytes) -> Block | None:
        """If that is the whole of one."""
        if len(data) >= LEAST_BYTES and isinstance(data, memoryview):
            with self._lock:
                for block in self._blocks:
                    if block.size == len(data) and block.array() is data.obj:
                        return block
        return None

    def _is_free(self, block: Block) -> bool:
        start = block.start
        return block.array() is None and self._pages[start : start + HEAD_BYTES] == _NO_LOANS


class PeersArena:
    def __init__(self, fd: int) -> None:
        """It closes the descriptor."""
        self._fd, self._pid = fd, os.getpid()
        weakref.finalize(self, os.close, fd).atexit = False
        self._pages = mmap.mmap(fd, 0, prot=mmap.PROT_READ)

    def borrow(self, loan: Loan, size: int) -> memoryview:
        if not 0 <= loan.flag < HEAD_BYTES or loan.start + HEAD_BYTES + size > len(self._pages):
            raise JobError("a message lies outside the memory that its sender shares")
        array = np.frombuffer(self._pages, np.uint8, size, loan.start + HEAD_BYTES)
        weakref.finalize(array, self._give_back, loan.start + loan.flag).atexit = False
        return array.data

    def _give_back(self, flag: int) -> None:
        if os.getpid() == self._pid:  # a forked child's views were never lent
            os.pwrite(self._fd, b"\0", flag)  # a plain store might overtake the reads before it
