"""A worker's link to the servers, over ZeroMQ."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from .. import _limits
from .._errors import JobError
from .._log import log
from ..settings import Cluster, RankInfo, Settings
from . import addresses, control, sockets
from .caller import Caller
from .control import Control
from .lanes import Lane, Lanes
from .link import WINDOW_BYTES, Bytes, Message, room
from .lr_file import Address, LrFile
from .origin import Origin
from .placement import Placement, PlacementRequest
from .progress import Progress
from .scheduler_client import SchedulerClient

_REPORT_SECONDS = 1.0


def introduction(settings: Settings, cluster: Cluster) -> Control:
    """A worker's part of its `JoinRequest`."""
    own, lr_address = settings.rank_info, None
    if own.rank == 0 and not cluster.is_served:
        with suppress(OSError):  # there is no temporary folder
            lr_address = Address.choose(settings.job_folder)
    return {
        "rank": own.rank,
        "local_rank": own.local_rank,
        "local_size": own.local_size,
        "lr_file": lr_address,
        "origin": Origin.own() if cluster.by_hand else None,
        "launch": settings.launch or "",
        "is_watched": settings.launch is not None,
    }


class ZmqWorkerLink:
    window_bytes, busy, serves_groups, is_elastic = WINDOW_BYTES, False, False, False

    def __init__(self, settings: Settings, scheduler: SchedulerClient, progress: Progress) -> None:
        self.rank_info, self.progress = settings.rank_info, progress
        self.label = f"worker {self.rank_info.rank}"
        self.servers: Sequence[str] = ()
        self._settings, self._scheduler, self._sockets = settings, scheduler, scheduler.sockets
        self._callers: dict[int, Caller] = {}  # by server. Each has either this or a lane
        self._nearby: dict[int, Lane] = {}
        self._lanes = Lanes(self._sockets.watch_descriptor)
        self._early: list[Message | Placement] = []  # what came while it greeted the servers
        self._lr_file: LrFile | None = None
        self._lr_address: Address | None = None
        self._lr_readers: frozenset[int] = frozenset()
        self._reconnections = scheduler.connections
        self._next_report = time.monotonic() + _REPORT_SECONDS

    def open(self, start: Control, cluster: Cluster) -> None:
        """Follows the scheduler's `start`, and returns once every server has answered."""
        self.label = start["label"]
        self.servers, offered, keys, lanes = zip(*start["servers"], strict=True)
        self.rank_info = self._place_in(start, cluster)
        self._lr_address = Address.here(start["lr_file"])
        if self.rank_info.rank == 0 and not (cluster.is_served or self.is_elastic):
            self._create_lr_file()
        every, there = f"//{addresses.EVERY}:", f"//{self._scheduler.scheduler_host}:"
        endpoints = [each.replace(every, there) or self._scheduler.endpoint for each in offered]
        sockets.require_descriptors(self.label, 4 * len(endpoints))
        timeout = self._settings.peer_timeout
        # A worker that has been given up for lost might still read blocks that are in use again.
        takes_lanes = self._settings.shares_memory and not self.is_elastic
        entry = control.encode({"type": "enter", "job": start["job"], "rank": self.rank_info.rank})
        for server, (endpoint, key) in enumerate(zip(endpoints, keys, strict=True)):
            if takes_lanes and (lane := self._lanes.dial(lanes[server])):
                self._nearby[server] = lane
                log.debug("%s shares memory with %s", self.label, self.servers[server])
            else:
                own = bytes.fromhex(key)
                self._callers[server] = Caller(self._sockets, endpoint, timeout, data=True, key=own)
            (self._nearby.get(server) or self._callers[server]).send(entry)
        # On one host a server can always be reached, though worker 0's GIL may delay it.
        self._await_servers(endpoints, self._settings.timeout if cluster.label else timeout)

    def place(self, requests: list[PlacementRequest]) -> None:
        batch: list[PlacementRequest] = []
        size = 0  # at least that of the batch, and of its answer
        for request in requests:
            batch.append(request)
            size += 12 * (len(request.name) + len(request.costs) + 3)
            if size > _limits.CONTROL_MESSAGE_BYTES // 2 or request is requests[-1]:
                self._scheduler.send({"type": "place", "requests": batch})
                batch, size = [], 0

    def publish_lr(self, tensor: int, sequence: int, lr: float) -> frozenset[int]:
        if self._lr_file and self._lr_file.write(tensor, sequence, lr):
            return self._lr_readers
        return frozenset()

    def allocate(self, server: int, size: int) -> memoryview:
        return self._lanes.allocate(size) if server in self._nearby else room(size)

    def send(self, server: int, data: Bytes) -> None:
        self.progress.sent_bytes += len(data)
        (self._nearby.get(server) or self._callers[server]).send(data)

    def poll(self, seconds: float) -> list[Message | Placement]:
        events, self._early = self._early, []
        ready = self._sockets.wait(0 if events else seconds)
        for message in self._hear_scheduler(ready):
            events += [Placement(*fields) for fields in message.get("placements", ())]
        has_moved = self._reconnections != self._scheduler.connections
        self._reconnections = self._scheduler.connections
        for server, caller in self._callers.items():
            if has_moved:
                caller.doubt()
            events += self._taken(server, caller.read(ready), caller.loss)
        for server, lane in self._nearby.items():
            if lane.fd in ready:
                received = lane.read()
                loss = "died: its connection closed" if lane.is_closed else None
                events += self._taken(server, received, loss)
        if (now := time.monotonic()) >= self._next_report:
            self._next_report = now + _REPORT_SECONDS
            self._scheduler.send({"type": "progress", "figures": self.progress.figures()})
            self._lanes.trim()
        return events

    def wake(self) -> None:
        self._sockets.wake()

    def fail(self, reason: str, lost: bool = False) -> JobError:
        return self._scheduler.fail(reason, lost)

    def leave(self) -> None:
        if self._lr_file and self._lr_address:
            self._lr_address.remove()  # servers have it mapped, and rank 0 pushes no more
        self._scheduler.leave()

    def close(self) -> None:
        if self._lr_address and self._scheduler.failure:
            self._lr_address.remove()
        if self._lr_file:
            self._lr_file.close()
        self._nearby.clear()
        self._lanes.close()
        self._scheduler.close()

    def _taken(self, server: int, received: list[memoryview], loss: str | None) -> list[Message]:
        if loss:
            raise self._lost(f"{self.servers[server]} {loss}, on its link to {self.label}")
        self.progress.received_bytes += sum(map(len, received))
        return [Message(server, data) for data in received]

    def _hear_scheduler(self, ready: dict[object, int]) -> list[Control]:
        return self._scheduler.read(ready)

    def _lost(self, reason: str) -> JobError:
        return self.fail(reason, lost=True)

    def _place_in(self, start: Control, cluster: Cluster) -> RankInfo:
        if cluster.is_served or self.is_elastic:
            given = {key: start[key] for key in ("rank", "size", "machine", "machines", "is_even")}
            return replace(self.rank_info, **given)
        if cluster.workers:
            given = {key: start[key] for key in ("machine", "is_even")}
            return replace(self.rank_info, machines=len(self.servers), **given)
        return self.rank_info

    def _create_lr_file(self) -> None:
        try:
            if self._lr_address is None:
                raise OSError("there is no temporary folder")
            self._lr_file = LrFile.create(self._lr_address)
        except OSError as error:
            log.warning("cannot create lr.s (%s), so the lr travels with each push", error)

    def _await_servers(self, endpoints: list[str], patience: float) -> None:
        silent, early = set(range(len(endpoints))), []
        # Longer than the scheduler takes to notice a frozen server, which is the likelier cause.
        deadline = time.monotonic() + patience + 4
        while silent:
            if time.monotonic() > deadline:
                raise self.fail(
                    f"{self.label} cannot reach {self.servers[min(silent)]} at "
                    f"{endpoints[min(silent)]}. Open that port, or give the server "
                    "--public-address, DMLC_INTERFACE or DMLC_NODE_HOST"
                )
            for event in self.poll(0.25):
                if isinstance(event, Message) and event.peer in silent:
                    silent.remove(event.peer)
                    if (control.decode(bytes(event.data)) or {}).get("reads_lr_file"):
                        self._lr_readers |= {event.peer}
                else:
                    early.append(event)
        self._early = early
