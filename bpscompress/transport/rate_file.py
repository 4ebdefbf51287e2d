"""`lr.s`, through which rank 0 gives the learning rate to the servers on its host.

Each tensor has a slot of its own, stamped with the turn it is for. A tensor's next turn begins
only when this one has ended, so the slot cannot change between a push and the server's reading.
"""

import mmap
import os
import secrets
import socket
import struct
import tempfile
from contextlib import suppress
from pathlib import Path

_LATEST = struct.Struct("<d")
_TOKEN = slice(16, 32)
_SLOT = struct.Struct("<Qd")  # the turn plus one, so that an unwritten slot matches none
_SLOTS = 65536
_SIZE = _TOKEN.stop + _SLOTS * _SLOT.size


def _this_host() -> str:
    """A network file system would show the file to other hosts too, but not keep it current."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


class RateFile:
    def __init__(self, path: Path, memory: mmap.mmap) -> None:
        self.path, self._memory = path, memory

    @classmethod
    def create(cls, parent: str | None) -> "RateFile":
        path = Path(tempfile.mkdtemp(prefix="bpscompress-", dir=parent)).absolute() / "lr.s"
        try:
            with path.open("x+b") as file:
                # Written out, since a full disk would make a sparse file's mapping raise SIGBUS.
                file.write(bytes(_SIZE))
                file.flush()
                memory = mmap.mmap(file.fileno(), _SIZE)
        except OSError:
            _remove(path)
            raise
        memory[_TOKEN] = secrets.token_bytes(16)
        return cls(path, memory)

    def address(self) -> list[str]:
        return [_this_host(), str(self.path), self._memory[_TOKEN].hex()]

    @classmethod
    def find(cls, address: list[str]) -> "RateFile | None":
        """Maps the file, if this process can see the very one that rank 0 writes."""
        host, path, token = address
        if host != _this_host() or os.path.basename(path) != "lr.s":
            return None
        try:
            with open(path, "rb") as file:
                memory = mmap.mmap(file.fileno(), _SIZE, access=mmap.ACCESS_READ)
        except (OSError, ValueError):
            return None
        return cls(Path(path), memory) if memory[_TOKEN].hex() == token else None

    def write(self, tensor: int, turn: int, rate: float) -> bool:
        """Returns False for a tensor past the last slot, whose rate has to travel instead."""
        _LATEST.pack_into(self._memory, 0, rate)
        if tensor < _SLOTS:
            _SLOT.pack_into(self._memory, _TOKEN.stop + tensor * _SLOT.size, turn + 1, rate)
        return tensor < _SLOTS

    def read(self, tensor: int, turn: int) -> float | None:
        if tensor >= _SLOTS:
            return None
        stamp, rate = _SLOT.unpack_from(self._memory, _TOKEN.stop + tensor * _SLOT.size)
        return rate if stamp == turn + 1 else None

    def remove(self) -> None:
        """Servers call this too, for a rank 0 that was killed. Other mappings stay valid."""
        self._memory.close()
        _remove(self.path)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink(missing_ok=True)
        path.parent.rmdir()
