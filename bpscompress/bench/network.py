"""Several hosts on this machine: network namespaces, joined by a bridge over shaped links.

Each namespace belongs to a process that waits on a pipe from us. So all of it needs no root,
touches nothing outside, and goes when we do, however we end.
"""

import os
import shutil
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from subprocess import PIPE, Popen
from typing import NamedTuple

from .._errors import ConfigError
from ..runtime.hosting import own_module

_MOST_HOSTS = 1000  # a bridge has 1,023 ports
_HOLD = ("sh", "-c", "echo ready && read _")


class Host(NamedTuple):
    address: str
    interface: str
    enter: tuple[str, ...] = ()  # runs the command that follows it on this host


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def network(
    bits_per_second: float | None, count: int, round_trip: float = 0.0, loss: float = 0.0
) -> Iterator[list[Host]]:
    """With no speed, all hosts are one loopback: a private one where that can be had. With a speed,
    `round_trip` adds so many seconds between any two hosts. `loss` drops that share of packets."""
    with ExitStack() as stack:
        if bits_per_second is None:
            try:
                enter = _entrance(_hold(stack, ["unshare", "--map-root-user", "--net"]))
                _configure(enter, "ip", ["link set lo up"])
            except ConfigError:
                enter = ()
            yield [Host("127.0.0.1", "lo", enter)] * count
            return
        if count > _MOST_HOSTS:
            raise ConfigError(f"--link joins at most {_MOST_HOSTS} hosts, not {count}")
        switch = _entrance(_hold(stack, ["unshare", "--map-root-user", "--net"]))
        _configure(switch, "ip", ["link add switch type bridge", "link set switch up"])
        hosts = [_add_host(stack, switch, number, bits_per_second) for number in range(count)]
        for host in hosts if loss else ():  # or the switch would drop whole bundles
            _configure(host.enter, "ip", [f"link set {host.interface} gso_max_segs 1"])
        if round_trip or loss:
            ports = [f"port{number}" for number in range(count)]
            _configure(switch, "ip", [f"link set {port} nomaster" for port in ports])
            slow_switch = own_module(
                "bpscompress.bench.switch", str(round_trip / 2), str(loss), *ports
            )
            _hold(stack, switch, slow_switch)
        yield hosts


def _add_host(stack: ExitStack, switch: Sequence[str], number: int, bits: float) -> Host:
    pid = _hold(stack, [*switch, "unshare", "--net"])
    host = Host(f"10.77.{number // 250}.{number % 250 + 1}", "eth0", _entrance(pid))
    port = f"port{number}"
    cable = f"link add {port} type veth peer name eth0 netns {pid}"
    _configure(switch, "ip", [cable, f"link set {port} master switch up"])
    # A bundle of packets above the burst would be taken apart, at a cost that no real card has.
    card = f"link set eth0 gso_max_size {min(burst_bytes(bits) * 3 // 4, 65536)} up"
    _configure(
        host.enter, "ip", ["link set lo up", f"address add {host.address}/16 dev eth0", card]
    )
    # A queue of 20 ms, but long enough for TCP's first packets, or a slow link would drop them.
    queue = min(max(int(bits / 8 * 0.02), 131072) + burst_bytes(bits), 2**31)
    shape = f"root tbf rate {bits:.0f}bit burst {burst_bytes(bits)} limit {queue}"
    _configure(switch, "tc", [f"qdisc replace dev {port} {shape}"])
    _configure(host.enter, "tc", [f"qdisc replace dev eth0 {shape}"])
    return host


def cut(one: Host, other: Host) -> None:
    """Packets between the two vanish from now on, and neither host is told."""
    for here, there in ((one, other), (other, one)):
        nowhere = f"lladdr 02:00:00:00:00:99 dev {here.interface} nud permanent"
        _configure(here.enter, "ip", [f"neighbour replace {there.address} {nowhere}"])


def mend(one: Host, other: Host) -> None:
    for here, there in ((one, other), (other, one)):
        _configure(here.enter, "ip", [f"neighbour del {there.address} dev {here.interface}"])


def move(host: Host, address: str) -> Host:
    """Gives it another address. Its connections so far fall silent."""
    changes = f"del {host.address}", f"add {address}"
    _configure(host.enter, "ip", [f"address {each}/16 dev {host.interface}" for each in changes])
    return host._replace(address=address)


def burst_bytes(bits_per_second: float) -> int:
    """What an idle link lets through at once. With less, the kernel's timers could not keep up."""
    return min(max(int(bits_per_second / 8 * 0.002), 3200), 2**30)


def _tool(name: str) -> str:
    path = shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    if path is None:
        package = "iproute2" if name in ("ip", "tc") else "util-linux"
        raise ConfigError(f"--link needs `{name}`; install {package}")
    return path


def _entrance(pid: int) -> tuple[str, ...]:
    return _tool("nsenter"), f"--target={pid}", "--user", "--net", "--preserve-credentials"


def _hold(stack: ExitStack, command: Sequence[str], program: Sequence[str] = _HOLD) -> int:
    words = [_tool(command[0]), *command[1:], *program]
    holder = stack.enter_context(
        Popen(words, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True, start_new_session=True)
    )
    assert holder.stdout is not None
    assert holder.stderr is not None
    if holder.stdout.readline() != "ready\n":
        raise ConfigError(
            "--link needs user and network namespaces, which this system refuses: "
            + holder.stderr.read().strip()
        )
    return holder.pid


def _configure(enter: Sequence[str], tool: str, lines: Sequence[str]) -> None:
    command = [*enter, _tool(tool), "-batch", "-"]
    done = subprocess.run(command, input="\n".join(lines) + "\n", capture_output=True, text=True)
    if done.returncode:
        raise ConfigError(f"--link cannot set up its network: {tool}: {done.stderr.strip()}")
