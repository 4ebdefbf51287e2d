"""What Linux tells of other processes."""

import os
from contextlib import suppress
from pathlib import Path


def state_of(pid: int) -> str:
    """The letter that `ps` shows: T when it is frozen, and Z when it has ended."""
    return _stat(pid)[0]


def setter_of(variable: str) -> int:
    """The nearest ancestor without that variable: the launcher, whatever scripts stand between."""
    pid = os.getppid()
    with suppress(OSError):
        while f"\0{variable}=".encode() in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
            pid = int(_stat(pid)[1])
    return pid


def _stat(pid: int) -> list[str]:
    with suppress(OSError):
        if fields := Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].decode().split():
            return fields
    return ["Z", "0"]
