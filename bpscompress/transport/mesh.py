"""A way from every rank's worker to every other rank's server: a lane if it can be, or a cable."""

import select
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from .bell import Bell
from .cables import Cable, Listener, Outlet, Seals
from .lanes import Lane, Lanes
from .link import Bytes, Message
from .pool import Pool

_DIALLERS = 64


class Contact(NamedTuple):
    """How to reach a rank's server."""

    lanes: str
    outlet: Outlet | None


class Side:
    """A worker's ways, or a server's. One thread uses them, and any may ring the `bell` or read
    the counts of messages."""

    def __init__(self, pool: Pool) -> None:
        self.bell, self.lanes, self._pool = Bell(), Lanes(self._watch), pool
        self.by_rank: dict[int, Lane | Cable] = {}
        self.on_close: Callable[[int], None] = lambda rank: None  # of the way to that rank
        self.sent: Counter[int] = Counter()
        self.received: Counter[int] = Counter()
        self._poller = select.poll()
        self._poller.register(self.bell.fd, select.POLLIN)

    def allocate(self, size: int) -> memoryview:
        return (self.lanes if self.lanes.are_in_use else self._pool).allocate(size)

    def send(self, rank: int, data: Bytes) -> None:
        self.sent[rank] += 1
        self.by_rank[rank].send(data)

    def poll(self, seconds: float) -> list[Message]:
        messages: list[Message] = []
        ready = dict(self._poller.poll(1000 * seconds))
        self.bell.reset(ready.pop(self.bell.fd, None) is not None)
        for rank, way in self.by_rank.items() if ready else ():
            if way.fd in ready:
                new = [Message(rank, data) for data in way.read()]
                self.received[rank] += len(new)
                messages += new
                if way.is_closed:
                    self.on_close(rank)
        self.lanes.trim()
        return messages

    def add_cable(self, rank: int, peer: socket.socket, seals: Seals | None) -> None:
        self.by_rank[rank] = Cable(peer, rank, seals, self._pool.allocate, self._watch)

    def close(self) -> None:
        while self.by_rank:
            self.by_rank.popitem()[1].close()
        self.lanes.close()

    def _watch(self, fd: int, events: int) -> None:
        if events:
            self._poller.register(fd, events)
        else:
            self._poller.unregister(fd)


class Mesh:
    def __init__(self, pool: Pool, shares_memory: bool, address: str | None) -> None:
        """Cables are to come to the `address`, if there is one."""
        self.worker, self.server = Side(pool), Side(pool)
        self.obstacle = ""  # why this rank could not connect
        self._listener: Listener | None = None
        self._shares_memory = shares_memory
        if shares_memory:
            self.server.lanes.listen()
        with suppress(OSError):
            self._listener = Listener(address) if address else None
        outlet = self._listener.outlet if self._listener else None
        self.contact = Contact(self.server.lanes.address, outlet)

    def connect(
        self,
        rank: int,
        contacts: Sequence[Contact],
        seals: Seals | None,
        all_agree: Callable[[bool], bool],
    ) -> bool:
        """`seals` are a worker's. Returns whether all ranks could."""
        others = {peer: contact for peer, contact in enumerate(contacts) if peer != rank}
        if not all_agree(self._dial(rank, others, seals)):
            return False
        names = {str(peer).encode(): peer for peer in others}
        for lane in self.server.lanes.accept():
            if (caller := names.pop(b"".join(lane.read()), None)) is None:
                lane.close()
            else:
                self.server.by_rank[caller] = lane
                lane.trust()
        if self._listener:
            for caller, peer in self._listener.accept({*names.values()}).items():
                self.server.add_cable(caller, peer, seals and Seals(*reversed(seals)))
        self._stop_listening()
        if missing := sorted(others.keys() - self.server.by_rank.keys()):
            self.obstacle = f"got no connection from worker {missing[0]}"
        return all_agree(not missing)

    def close(self) -> None:
        self._stop_listening()
        self.worker.close()
        self.server.close()

    def _dial(self, rank: int, others: dict[int, Contact], seals: Seals | None) -> bool:
        outlets: dict[int, Outlet] = {}
        for peer, contact in others.items():
            if self._shares_memory and (lane := self.worker.lanes.dial(contact.lanes)):
                lane.send(str(rank).encode())
                self.worker.by_rank[peer] = lane
            elif self._listener is None:
                self.obstacle = "has no address for plain TCP beside Gloo's"
                return False
            elif contact.outlet is None:
                return False
            else:
                outlets[peer] = contact.outlet
        with ThreadPoolExecutor(_DIALLERS) as diallers:
            calls = {peer: diallers.submit(outlet.dial, rank) for peer, outlet in outlets.items()}
        for peer, call in calls.items():
            try:
                self.worker.add_cable(peer, call.result(), seals)
            except OSError as error:
                address, port, _ = outlets[peer]
                self.obstacle = f"could not reach worker {peer} at {address}, port {port}: {error}"
        return not self.obstacle

    def _stop_listening(self) -> None:
        self.server.lanes.stop_listening()
        if self._listener:
            self._listener.close()
