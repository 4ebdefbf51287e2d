"""Keeps a forked child from holding this process's connections open.

Peers learn that a process was killed when its connections close. A data loader's workers outlive
it and share them, so without this the peers would have to wait for the heartbeats to lapse.
"""

import os
from contextlib import suppress

from . import addresses

_endpoints: list[str] = []  # those that this process listens on, or connects to


def guard(endpoint: str) -> None:
    _endpoints.append(endpoint)


def release(endpoint: str) -> None:
    with suppress(ValueError):  # a child has forgotten them all
        _endpoints.remove(endpoint)


def _is_ours(fd: int) -> bool:
    with addresses.borrowed(fd) as found:
        if any(each in _endpoints for each in addresses.spellings(found.getsockname())):
            return True
        return any(each in _endpoints for each in addresses.spellings(found.getpeername())[:1])


def _let_go() -> None:
    if not _endpoints:
        return
    with suppress(OSError), open(os.devnull, "rb") as nothing:
        for fd in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                if _is_ours(fd):
                    os.dup2(nothing.fileno(), fd, inheritable=False)  # so the number stays taken
    _endpoints.clear()


os.register_at_fork(after_in_child=_let_go)
