"""A way from every rank's worker to every other rank's server: a lane if it can be, or a cable."""

import select
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import Thread
from typing import NamedTuple

from .bell import Bell
from .cables import Cable, Listener, Outlet, Seals
from .lanes import Lane, Lanes
from .link import Bytes, Message
from .pool import Pool

_CONNECT_SECONDS = 10.0


class Contact(NamedTuple):
    """How to reach a rank's server."""

    lanes: str
    outlet: Outlet | None


class Side:
    """A worker's ways, or a server's. One thread uses them, and any may call `wake` or read
    the counts of messages."""

    def __init__(self, pool: Pool) -> None:
        self.lanes, self._pool = Lanes(self._watch), pool
        self._bell: Bell | None = Bell()  # its descriptors go with the last reference to it
        self.by_rank: dict[int, Lane | Cable] = {}
        self.on_close: Callable[[int], None] = lambda rank: None  # of the way to that rank
        self.sent: Counter[int] = Counter()
        self.received: Counter[int] = Counter()
        self._poller = select.poll()
        self._poller.register(self._bell.fd, select.POLLIN)

    def allocate(self, size: int) -> memoryview:
        return (self.lanes if self.lanes.are_in_use else self._pool).allocate(size)

    def send(self, rank: int, data: Bytes) -> None:
        self.sent[rank] += 1
        self.by_rank[rank].send(data)

    def poll(self, seconds: float) -> list[Message]:
        messages: list[Message] = []
        assert self._bell is not None
        ready = dict(self._poller.poll(1000 * seconds))
        self._bell.reset(ready.pop(self._bell.fd, None) is not None)
        for rank, way in self.by_rank.items() if ready else ():
            if way.fd in ready:
                new = [Message(rank, data) for data in way.read()]
                self.received[rank] += len(new)
                messages += new
                if way.is_closed:
                    self.on_close(rank)
        self.lanes.trim()
        return messages

    def wake(self) -> None:
        if bell := self._bell:
            bell.ring()

    def add_cable(self, rank: int, peer: socket.socket, seals: Seals | None) -> None:
        self.by_rank[rank] = Cable(peer, rank, seals, self._pool.allocate, self._watch)

    def close(self) -> None:
        while self.by_rank:
            self.by_rank.popitem()[1].close()
        self.lanes.close()
        self._bell = None

    def _watch(self, fd: int, events: int) -> None:
        if events:
            self._poller.register(fd, events)
        else:
            self._poller.unregister(fd)


class Mesh:
    def __init__(
        self, pool: Pool, shares_memory: bool, address: str | None, timeout: float
    ) -> None:
        """Cables are to come to the `address`, if there is one. The other ranks wait for this one
        no longer than the `timeout`."""
        self._patience = min(_CONNECT_SECONDS, timeout / 2)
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
            for caller, peer in self._listener.accept({*names.values()}, self._patience).items():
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
        sockets: dict[int, socket.socket] = {}

        def call(peer: int, outlet: Outlet) -> None:
            try:
                sockets[peer] = outlet.dial(rank, self._patience)
            except OSError as error:
                address, port, _ = outlet
                self.obstacle = f"could not reach worker {peer} at {address}, port {port}: {error}"

        callers = [Thread(target=call, args=each, daemon=True) for each in outlets.items()]
        for caller in callers:
            caller.start()
        for caller in callers:
            caller.join()
        for peer, connected in sorted(sockets.items()):
            self.worker.add_cable(peer, connected, seals)
        return not self.obstacle

    def _stop_listening(self) -> None:
        self.server.lanes.stop_listening()
        if self._listener:
            self._listener.close()
