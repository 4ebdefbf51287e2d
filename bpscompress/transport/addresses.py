"""Which address a process listens on, and how it is written for ZeroMQ."""

import fcntl
import hashlib
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .._errors import ConfigError
from .._log import listed, log
from ..settings import Settings
from ..settings.secret import SHORT_SECRET

EVERY = "0.0.0.0"  # all of a host's addresses
EVERY_V6 = "::"  # and those of IPv6 too

_SIOCGIFADDR = 0x8915
_CREDENTIALS = struct.Struct("3i")


def resolve(host: str) -> str | None:
    """An address for a name, IPv4 if it has one."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        return None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def bracketed(address: str) -> str:
    return f"[{address}]" if ":" in address else address


def tcp(address: str, port: int | str) -> str:
    return f"tcp://{bracketed(address)}:{port}"


def public(host: str, port: int) -> str:
    if (address := resolve(host)) is None:
        raise ConfigError(f"--public-address is {host!r}, which has no address")
    return tcp(address, port)


def spellings(name: Any) -> list[str]:
    """The endpoints that a socket's address, as the system gives it, may stand for."""
    if isinstance(name, tuple):
        return [tcp(each, name[1]) for each in (str(name[0]), EVERY, EVERY_V6)]
    return ["ipc://@" + os.fsdecode(name[1:])] if isinstance(name, bytes) else []


@contextmanager
def borrowed(fd: int) -> Iterator[socket.socket]:
    """A socket object that leaves the descriptor open, and as it was."""
    # Told that it does not block, Python does not make it so for the sake of a default timeout.
    found = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=fd)
    try:
        yield found
    finally:
        found.detach()


def is_own_user(peer: socket.socket) -> bool:
    """Whether the other end of a Unix socket is."""
    found = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(found)[1] == os.geteuid())


def rendezvous(label: str) -> str:
    """Where the workers of one machine meet without a scheduler's address. It leaves no file."""
    return f"ipc://@bpscompress-{os.getuid()}-{hashlib.sha256(label.encode()).hexdigest()[:16]}"


def route_to(address: str) -> str | None:
    """This host's address on the way to another. No packet is sent."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 9))
        except OSError:
            return None
        return str(probe.getsockname()[0])


def address_of(interface: str) -> str | None:
    request = struct.pack("256s", interface.encode()[:15])
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24])
        except OSError:
            return None


def own_by_name() -> str:
    """The first of this host's addresses that its name stands for, or else loopback."""
    with suppress(socket.gaierror, UnicodeError):
        for family, *_, place in socket.getaddrinfo(
            socket.gethostname(), 0, type=socket.SOCK_STREAM
        ):
            with suppress(OSError), socket.socket(family) as probe:
                probe.bind(place)
                return str(place[0])
    return "127.0.0.1"


def chosen_address(settings: Settings) -> tuple[str, str] | None:
    """The address that the user chose for this host, and the variable that says so."""
    if settings.node_host:
        if (address := resolve(settings.node_host)) is None:
            raise ConfigError(f"DMLC_NODE_HOST is {settings.node_host!r}, which has no address")
        return address, "DMLC_NODE_HOST"
    if settings.interface:
        if (address := address_of(settings.interface)) is None:
            raise ConfigError(
                f"DMLC_INTERFACE is {settings.interface!r}, which has no IPv4 address here; "
                f"this host has {listed(name for _, name in socket.if_nameindex())}"
            )
        return address, "DMLC_INTERFACE"
    return None


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def stays_on_host(endpoint: str) -> bool:
    return is_loopback(endpoint.removeprefix("tcp://").rpartition(":")[0].strip("[]"))


def every_address() -> str:
    try:
        socket.create_server((EVERY_V6, 0), family=socket.AF_INET6, dualstack_ipv6=True).close()
    except (OSError, ValueError):  # this host has no IPv6
        return EVERY
    return EVERY_V6


def is_loopback_only_here(host: str, address: str) -> bool:
    """Debian and Ubuntu map a host's own name to loopback, though it leads others here too."""
    named = any(map(str.isalpha, host)) and "localhost" not in host.lower()
    return named and ":" not in address and is_loopback(address)


def warn_if_open(address: str, settings: Settings) -> None:
    if is_loopback(address):
        return
    if not settings.secret:
        log.warning(
            "anyone who can reach %s can join or stop this job, since BPSCOMPRESS_INSECURE is set",
            "this host" if address in (EVERY, EVERY_V6) else address,
        )
    elif len(settings.secret) < SHORT_SECRET:
        log.warning("the secret is short enough to guess; use a long phrase")
