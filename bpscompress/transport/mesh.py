"""Lanes from every rank's worker to every rank's server, for ranks that are all on one host."""

import select
from collections.abc import Callable, Sequence

from .bell import Bell
from .lanes import Lane, Lanes
from .link import Message


class Side:
    """A worker's lanes, or a server's. One thread uses them, and any may ring the `bell`."""

    def __init__(self) -> None:
        self.bell, self.lanes = Bell(), Lanes(self._watch)
        self.by_rank: dict[int, Lane] = {}
        self._poller = select.poll()
        self._poller.register(self.bell.fd, select.POLLIN)

    @property
    def is_sending(self) -> bool:
        return any(lane.is_sending for lane in self.by_rank.values())

    def poll(self, seconds: float, to_the_end: bool = False) -> list[Message]:
        """A rank that has died is noticed elsewhere."""
        messages: list[Message] = []
        while True:
            ready = dict(self._poller.poll(1000 * seconds))
            self.bell.reset(ready.pop(self.bell.fd, None) is not None)
            for rank, lane in self.by_rank.items() if ready else ():
                if lane.fd in ready:
                    messages += [Message(rank, data) for data in lane.read()]
            if not (to_the_end and ready):
                self.lanes.trim()
                return messages

    def close(self) -> None:
        self.by_rank = {}
        self.lanes.close()

    def _watch(self, fd: int, events: int) -> None:
        if events:
            self._poller.register(fd, events)
        else:
            self._poller.unregister(fd)


class Mesh:
    def __init__(self) -> None:
        self.worker, self.server = Side(), Side()
        self.server.lanes.listen()

    def connect(
        self, rank: int, addresses: Sequence[str], all_agree: Callable[[bool], bool]
    ) -> bool:
        """`addresses` are where each rank's server listens. Returns whether all ranks could."""
        for peer, address in enumerate(addresses):
            if (lane := self.worker.lanes.dial(address)) is None:
                break
            lane.send(str(rank).encode())
            self.worker.by_rank[peer] = lane
        if not all_agree(len(self.worker.by_rank) == len(addresses)):
            return False
        names = {str(peer).encode(): peer for peer in range(len(addresses))}
        for lane in self.server.lanes.accept():
            if (caller := names.pop(b"".join(lane.read()), None)) is None:
                lane.close()
            else:
                self.server.by_rank[caller] = lane
                lane.trust()
        self.server.lanes.stop_listening()
        return all_agree(not names)

    def close(self) -> None:
        self.worker.close()
        self.server.close()
