"""Keeps a forked child from holding this process's connections open.

Peers learn that a process was killed when its connections close. A data loader's workers outlive
it and share them, so without this the peers would have to wait for the heartbeats to lapse.
"""

import os
import socket
from contextlib import suppress
from typing import Any

from . import addresses

_endpoints: list[str] = []  # those that this process listens on, or connects to


def guard(endpoint: str) -> None:
    _endpoints.append(endpoint)


def release(endpoint: str) -> None:
    with suppress(ValueError):  # a child has forgotten them all
        _endpoints.remove(endpoint)


def _spelt(name: Any) -> str:
    if isinstance(name, tuple):
        return addresses.tcp(str(name[0]), name[1])
    return "ipc://@" + os.fsdecode(name[1:]) if isinstance(name, bytes) else ""


def _is_ours(fd: int) -> bool:
    found = socket.socket(fileno=fd)
    try:
        return (
            _spelt(found.getsockname()) in _endpoints or _spelt(found.getpeername()) in _endpoints
        )
    finally:
        found.detach()


def _let_go() -> None:
    if not _endpoints:
        return
    # With a default timeout, looking at a socket would make it non-blocking for the parent too.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    with suppress(OSError), open(os.devnull, "rb") as nothing:
        for fd in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                if _is_ours(fd):
                    os.dup2(nothing.fileno(), fd, inheritable=False)  # so the number stays taken
    socket.setdefaulttimeout(timeout)
    _endpoints.clear()


os.register_at_fork(after_in_child=_let_go)
