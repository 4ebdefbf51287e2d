"""Finds out what listens at an endpoint. ZeroMQ itself says only that a handshake failed."""

import socket
from typing import Literal

from ..settings import Settings
from ..settings.secret import FILE_NAME

Listener = Literal["with a secret", "without a secret", "something else", "silent"]

# A ZMTP signature and major version, to which a ZeroMQ socket replies with its mechanism.
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03"
_MECHANISMS: dict[bytes, Listener] = {
    b"CURVE": "with a secret",
    b"PLAIN": "with a secret",  # a server's own port
    b"NULL": "without a secret",
}


def probe(endpoint: str, seconds: float) -> Listener:
    """Raises `OSError` if nothing listens."""
    kind, _, where = endpoint.partition("://")
    host, _, port = where.rpartition(":")
    family = socket.AF_UNIX if kind == "ipc" else socket.AF_INET6 if "[" in host else socket.AF_INET
    with socket.socket(family) as probe:
        probe.settimeout(seconds)
        probe.connect("\0" + where[1:] if kind == "ipc" else (host.strip("[]"), int(port)))
        probe.sendall(_GREETING)
        try:
            with probe.makefile("rb") as stream:
                reply = stream.read(32)
        except TimeoutError:
            return "silent"
    return _MECHANISMS.get(reply[12:].rstrip(b"\0"), "something else")


def secret_problem(listener: Listener, settings: Settings) -> str:
    """Why a scheduler that is there turns this process away, and what to do."""
    unset = "Unset BPSCOMPRESS_INSECURE on all hosts"
    if not settings.secret:
        return f"it has a secret, and this process has none. {unset}"
    if listener == "without a secret":
        return f"this process has a secret, and the scheduler has none. {unset}"
    if settings.secret_file is None:
        return "its BPSCOMPRESS_SECRET is not this process's. Set the same one on all hosts"
    return (
        f"its secret is not the one in {settings.secret_file} on {socket.gethostname()}. "
        f"Copy ~/{FILE_NAME} from the scheduler's host over that file, with `scp -p`, or set the "
        "same BPSCOMPRESS_SECRET on all hosts"
    )
