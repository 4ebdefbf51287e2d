"""A server's link to the workers, over ZeroMQ."""

import secrets
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import zmq

from .._errors import ConfigError, JobError
from .._log import log
from ..settings import Cluster, Settings
from . import addresses, control, sockets
from .control import Control
from .extension import Extension
from .lanes import Lane, Lanes
from .link import Absence, Bytes, Formation, Message
from .lr_file import Address, LrFile
from .scheduler_client import SchedulerClient
from .switchboard import Arrival, Switchboard

# From each worker. TCP holds back the rest, so a server that falls behind does not take in every
# worker's whole step beside the results that it is making.
_WAITING_MESSAGES = 1
_POLLED_BYTES = 32768  # a poll ends at this much: what it takes out, ZeroMQ fills up again
_ENTRY_BYTES = 256


class Port(NamedTuple):
    """Where a server in a process of its own listens."""

    number: int | None = None  # by default the system picks one
    public_host: str | None = None  # by which workers reach it, through NAT or a forward
    public_number: int | None = None


class ZmqServerLink:
    def __init__(
        self, settings: Settings, cluster: Cluster, where: Port | Extension | None
    ) -> None:
        """Returns once the whole job has joined. With None, it is one of a worker's threads."""
        self._scheduler = SchedulerClient(settings, cluster)
        self._sockets = self._scheduler.sockets
        self._ranks: dict[bytes, int] = {}  # by token
        self._tokens: dict[int, bytes] = {}
        self._early: dict[
            bytes, Control | None
        ] = {}  # from those who heard of a formation before we did
        self._socket: sockets.Socket | None = None
        self._lr_file: LrFile | None = None
        self._lr_address: Address | None = None
        self.stopped = self.is_elastic = False
        self.label = "a server"
        self._board: Switchboard | Extension
        has_port = not isinstance(where, Extension)
        self._key = secrets.token_bytes(32) if settings.secret and has_port else b""
        self._lanes = Lanes(self._sockets.watch_descriptor)
        self._nearby: dict[bytes, Lane] = {}  # by a token of this server's making
        try:
            self._scheduler.locate()
            if isinstance(where, Extension):
                self._board, where.wake_server, endpoint = where, self.wake, ""
            else:
                endpoint = self._listen(settings, cluster, where)
                if settings.shares_memory and not (where and where.public_host):
                    self._lanes.listen()
            start = self._scheduler.join(
                "server", endpoint=endpoint, key=self._key.hex(), lanes=self._lanes.address
            )
            self._lr_address, self.is_elastic = Address.here(start["lr_file"]), start["least"] > 0
            self._begin(start)
        except BaseException as error:
            self.fail(f"a server was stopped while joining: {error!r}", lost=True)
            self.close()
            raise
        if self._socket:
            self._sockets.watch(self._socket)

    @property
    def may_come_back(self) -> bool:
        """Whether it has only lost its scheduler, for whose return the workers wait."""
        return self.is_elastic and self._scheduler.is_cut_off

    def read_lr(self, tensor: int, sequence: int) -> float | None:
        return self._lr_file.read(tensor, sequence) if self._lr_file else None

    def allocate(self, size: int) -> memoryview:
        return self._lanes.allocate(size)

    def send(self, rank: int, data: Bytes) -> None:
        # If the worker is gone, it or the scheduler says why.
        if token := self._tokens.get(rank):
            self._send([token], data)
        elif rank in self._awaited:
            self._awaited[rank].append(data)

    def send_to_all(self, data: Bytes) -> None:
        self._send(self._tokens.values(), self._lanes.placed(data))

    def poll(self, seconds: float) -> list[Message | Absence | Formation]:
        ready = self._sockets.wait(seconds)
        events: list[Message | Absence | Formation] = []
        for message in self._scheduler.read(ready):
            self.stopped |= message["type"] == "stop"
            if message["type"] == "gone":
                self._drop(message["rank"])
                events.append(Absence(message["rank"]))
            elif message["type"] == "start":
                self._begin(message)
                events = [Formation(self.workers, message["is_afresh"])]
        most = len(self.workers) if self._socket in ready else 0
        for token, is_data, data in (
            *self._board.receive(most, _POLLED_BYTES),
            *self._read_lanes(ready),
        ):
            if (rank := self._ranks.get(token)) is None:
                is_sound = is_data and data is not None and len(data) < _ENTRY_BYTES
                self._let_in(token, control.decode(bytes(data or b"")) if is_sound else None)
            elif data is None:
                raise JobError(f"{self.workers[rank]} sent a server a message that is garbled")
            else:
                events.append(Message(rank, data))
        return events

    def wake(self) -> None:
        self._sockets.wake()

    def fail(self, reason: str, lost: bool = False) -> JobError:
        return self._scheduler.fail(reason, lost)

    def close(self) -> None:
        if self._lr_address:
            self._lr_address.remove()
        if self._lr_file:
            self._lr_file.close()
        self._nearby.clear()
        self._lanes.close()
        self._scheduler.close()

    def _send(self, tokens: Iterable[bytes], data: Bytes) -> None:
        far = []
        for token in tokens:
            if lane := self._nearby.get(token):
                lane.send(data)
            else:
                far.append(token)
        if far:
            self._board.send(far, data)

    def _read_lanes(self, ready: dict[object, int]) -> list[Arrival]:
        self._lanes.trim()
        if self._lanes.fd in ready:
            self._nearby |= {secrets.token_bytes(16): lane for lane in self._lanes.accept()}
        arrivals = []
        for token, lane in [*self._nearby.items()]:
            if lane.fd in ready:
                arrivals += [Arrival(token, True, data) for data in lane.read()]
                if lane.is_closed:  # its worker or the scheduler says why
                    del self._nearby[token]
        return arrivals

    def _forget(self, token: bytes) -> None:
        if lane := self._nearby.pop(token, None):
            lane.close()
        else:
            self._board.forget(token)

    def _begin(self, start: Control) -> None:
        sockets.require_descriptors(start["label"], len(start["workers"]))
        sockets.allow_descriptors(1024 + 3 * len(start["workers"]))  # if they all take lanes
        if self.is_elastic:
            self._lanes.stop_listening()
        for rank in list(self._tokens):
            self._drop(rank)
        self.label, self._job = start["label"], start["job"]
        self.workers: Sequence[str] = start["workers"]
        # Those that have yet to enter, each with what it is to be told then.
        self._awaited: dict[int, list[Bytes]] = {rank: [] for rank in range(len(self.workers))}
        early, self._early = self._early, {}
        for token, entry in early.items():
            self._let_in(token, entry)

    def _drop(self, rank: int) -> None:
        self._awaited.pop(rank, None)
        if token := self._tokens.pop(rank, None):
            del self._ranks[token]
            self._forget(token)

    def _listen(self, settings: Settings, cluster: Cluster, port: Port | None) -> str:
        address, why = addresses.chosen_address(settings) or (self._scheduler.address, None)
        if port and port.public_host and not why:
            address, why = addresses.every_address(), "--public-address"
        elif not why and addresses.is_loopback_only_here(cluster.host, address):
            # Each worker then comes by the address that it has for the scheduler.
            address, why = addresses.EVERY, "DMLC_PS_ROOT_URI"
        socket = self._socket = self._sockets.listener(data=True, key=self._key)
        if port:  # in a worker, the GIL may stop it for so long that TCP would back off for minutes
            socket.setsockopt(zmq.RCVHWM, _WAITING_MESSAGES)
        number = port and port.number
        try:
            door = self._sockets.bind_with_door(socket, addresses.tcp(address, number or "*"))
        except zmq.ZMQError as error:
            raise ConfigError(
                f"the server cannot listen on {f'port {number} of ' * bool(number)}{address} "
                f"({why or 'the way to the scheduler'}): {zmq.strerror(error.errno or 0)}"
            ) from None
        self._board = Switchboard(socket, settings.peer_timeout, door, self._key)
        endpoint = door.endpoint
        if port and port.public_host:
            number = port.public_number or int(endpoint.rpartition(":")[2])
            endpoint, why = addresses.public(port.public_host, number), "--public-address"
        addresses.warn_if_open(address, settings)
        (log.debug if settings.launcher and addresses.is_loopback(address) else log.info)(
            "the server offers %s, %s",
            endpoint.removeprefix("tcp://"),
            f"as {why} says" if why else "the address that routes to the scheduler",
        )
        return endpoint

    def _let_in(self, token: bytes, entry: Control | None) -> None:
        """A conversation's first message says whose it is."""
        match entry:
            case {"job": self._job, "rank": int(rank)} if rank in self._awaited:
                held = self._awaited.pop(rank)
                self._ranks[token], self._tokens[rank] = rank, token
                if lane := self._nearby.get(token):
                    lane.trust()
                if not self._awaited:
                    self._lanes.stop_listening()
                if rank == 0:
                    self._lr_file = LrFile.find(self._lr_address) if self._lr_address else None
                    source = "from lr.s" if self._lr_file else "with each push"
                    log.debug("the learning rate comes %s", source)
                welcome = {"type": "entered", "reads_lr_file": self._lr_file is not None}
                for data in (control.encode(welcome), *held):
                    self.send(rank, data)
            case {"job": str(job)} if self.is_elastic and job != self._job:
                self._early[token] = entry
            case _:
                self._forget(token)
