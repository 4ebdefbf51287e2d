"""An Ethernet switch that delays every frame and may lose some, since not every kernel has netem.

It runs in the network namespace of `network`'s switch, until its standard input closes.
"""

import random
import select
import socket
import sys
import time
from collections import deque
from contextlib import suppress

_ALL_PROTOCOLS, _SOL_PACKET, _PACKET_VNET_HDR, _OUTGOING = 3, 263, 15, 4
# With that option a frame follows a header, which lets it stay a bundle without checksums.
_DESTINATION, _SOURCE = slice(10, 16), slice(16, 22)


def _open(port: str) -> socket.socket:
    opened = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ALL_PROTOCOLS))
    opened.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
    for buffer in (socket.SO_RCVBUF, socket.SO_SNDBUF):
        opened.setsockopt(socket.SOL_SOCKET, buffer, 1 << 24)
    opened.bind((port, _ALL_PROTOCOLS))
    opened.setblocking(False)
    return opened


def run(seconds: float, loss: float, names: list[str]) -> None:
    chance = random.Random(0)
    ports = [_open(name) for name in names]
    by_address: dict[bytes, socket.socket] = {}
    held: deque[tuple[float, socket.socket, bytes]] = deque()
    print("ready", flush=True)
    while True:
        wait = max(held[0][0] - time.monotonic(), 0) if held else None
        ready = select.select([0, *(port.fileno() for port in ports)], [], [], wait)[0]
        if 0 in ready:
            return
        for port in (each for each in ports if each.fileno() in ready):
            frame, (_, _, kind, *_) = port.recvfrom(1 << 17)
            if kind != _OUTGOING and chance.random() >= loss:
                by_address[frame[_SOURCE]] = port
                held.append((time.monotonic() + seconds, port, frame))
        while held and held[0][0] <= time.monotonic():
            _, source, frame = held.popleft()
            known = by_address.get(frame[_DESTINATION])
            for port in [known] if known else (each for each in ports if each is not source):
                with suppress(OSError):  # a full queue drops it, as on any link
                    port.send(frame)


if __name__ == "__main__":
    run(float(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
