"""A worker's link to the servers, over ZeroMQ."""

import time
from collections.abc import Sequence

import zmq

from .._errors import JobError
from .._log import log
from .._settings import Cluster, Settings
from . import control, sockets
from .link import Bytes, Message
from .member import Member
from .placement import Placement, PlacementRequest
from .rate_file import RateFile


class ZmqWorkerLink:
    def __init__(self, settings: Settings, cluster: Cluster, endpoint: str | None = None) -> None:
        """Returns once the whole job has joined and every server has answered."""
        place = settings.place
        self._member = Member(settings, cluster, endpoint)
        self._sockets = self._member.sockets
        self._rate_file: RateFile | None = None
        self._rate_readers: frozenset[int] = frozenset()
        self.label = f"worker {place.rank}"
        try:
            if place.rank == 0:
                self._create_rate_file(settings)
            start = self._member.join(
                "worker",
                rank=place.rank,
                local_size=place.local_size,
                rate_file=self._rate_file and self._rate_file.address(),
            )
            self.label = start["label"]
            self.servers: Sequence[str] = [label for label, _ in start["servers"]]
            endpoints = [endpoint for _, endpoint in start["servers"]]
            self._connections = [self._sockets.connection(at, data=True) for at in endpoints]
            self._greet(start["job"], place.rank, endpoints, settings.peer_timeout)
        except BaseException as error:
            self.fail(f"{self.label} was stopped while joining: {error!r}")
            self.close()
            raise

    def place(self, requests: list[PlacementRequest]) -> None:
        self._member.send({"type": "place", "requests": requests})

    def publish_rate(self, tensor: int, turn: int, rate: float) -> frozenset[int]:
        if self._rate_file and self._rate_file.write(tensor, turn, rate):
            return self._rate_readers
        return frozenset()

    def send(self, server: int, data: Bytes) -> None:
        sockets.send(self._connections[server][0], data)

    def poll(self, seconds: float) -> list[Message | Placement]:
        ready = self._sockets.wait(seconds)
        events: list[Message | Placement] = []
        for message in self._member.read(ready):
            events += [Placement(*fields) for fields in message.get("placements", ())]
        for server, (socket, monitor) in enumerate(self._connections):
            if socket in ready:
                events += [Message(server, frames[0].buffer) for frames in sockets.receive(socket)]
            if monitor in ready and zmq.EVENT_DISCONNECTED in sockets.events(monitor):
                raise self.fail(
                    f"{self.servers[server]} died, or its link to {self.label} was cut"
                    if self._greeted
                    else self._unreachable(server)
                )
        return events

    def wake(self) -> None:
        self._sockets.wake()

    def fail(self, reason: str) -> JobError:
        return self._member.fail(reason)

    def close(self) -> None:
        healthy = self._member.failure is None
        if healthy:
            self._member.leave()
        self._sockets.close(flush=healthy)
        if self._rate_file:
            # Servers have it mapped, and rank 0 pushes no more.
            self._rate_file.remove()

    def _create_rate_file(self, settings: Settings) -> None:
        try:
            self._rate_file = RateFile.create(settings.job_folder)
        except OSError as error:
            log.warning("cannot create lr.s (%s), so the rate travels with each push", error)

    def _greet(self, job: str, rank: int, endpoints: list[str], patience: float) -> None:
        self._endpoints, self._greeted = endpoints, False
        for server in range(len(endpoints)):
            self.send(server, control.encode({"type": "hello", "job": job, "rank": rank}))
        silent = set(range(len(endpoints)))
        # Longer than the scheduler takes to notice a frozen server, which is the likelier cause.
        deadline = time.monotonic() + patience + 2
        while silent:
            if time.monotonic() > deadline:
                raise self.fail(self._unreachable(min(silent)))
            for event in self.poll(0.25):
                if isinstance(event, Message):
                    silent.discard(event.peer)
                    if (control.decode(bytes(event.data)) or {}).get("reads_rate_file"):
                        self._rate_readers |= {event.peer}
        self._greeted = True

    def _unreachable(self, server: int) -> str:
        return (
            f"{self.label} cannot reach {self.servers[server]} at {self._endpoints[server]}. "
            "Open that port, or set DMLC_INTERFACE or DMLC_NODE_HOST on the server"
        )
