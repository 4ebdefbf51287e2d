"""The scheduler: puts a `Membership` on a socket, and notices who has gone."""

import errno
import signal
import time
from socket import gethostname

import zmq

from .._errors import ConfigError, JobError
from .._log import log
from ..settings import Cluster, Settings
from ..settings.secret import FILE_NAME
from . import addresses, control, sockets
from .door import REFUSALS, Door
from .elastic import ElasticMembership
from .extension import Extension
from .lr_file import Address
from .membership import Membership, Outbox
from .origin import Origin
from .seating import Seating
from .switchboard import Switchboard

REMINDER_SECONDS = 3.0
_FAREWELL_SECONDS = 1.0
_LATECOMER_SECONDS = 2.0


class Scheduler:
    def __init__(self, settings: Settings, cluster: Cluster, fd: int | None = None) -> None:
        """Listens at the cluster's address, which `fd` may already hold. That of `serve` has an
        `extension`, through which a server can share the port."""
        connections = cluster.machines + cluster.servers + cluster.workers * (1 + cluster.is_served)
        sockets.require_descriptors("the scheduler", connections)
        self._timeout = settings.timeout
        self._reminds = not settings.launcher  # there the workers' word is enough
        self._membership = _membership_for(settings, cluster)
        self._secret_file, self._has_refused = settings.secret_file, False
        self._missing, self._waiting_since, self._next_reminder = "", 0.0, 0.0
        self._sockets = sockets.Sockets(settings)
        self.extension = Extension(self._sockets.wake)
        self._door: Door | None = None
        self._dismissed: set[bytes] = set()  # those that have been sent their last message
        try:
            if cluster.label:
                self._socket = self._listen_on_this_host(cluster.label)
            elif cluster.is_served:
                self._socket = self._listen_for_both(settings, cluster)
            else:
                self._socket = self._listen(settings, cluster, fd)
        except BaseException:
            self._sockets.close(flush=False)
            raise
        self._sockets.watch(self._socket)
        self._monitor = self._door.monitor if self._door else self._sockets.monitor(self._socket)
        self._board = Switchboard(self._socket, settings.peer_timeout, self._door)

    @property
    def running(self) -> bool:
        return self._membership.running

    @property
    def port(self) -> int:
        return int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def run(self) -> None:
        """Returns when all workers have left, and raises `JobError` if the job fails."""
        membership = self._membership
        try:
            next_look = 0.0
            while not membership.finished and membership.failure is None:
                self._run_once(0.25)
                if (now := time.monotonic()) >= next_look:
                    next_look = now + 0.5
                    self._mind_the_wait(now)
            self._see_off()
        except BaseException as error:
            # Workers that can wait for another scheduler do, unless a person has stopped this one.
            if not membership.least or getattr(error, "number", signal.SIGINT) == signal.SIGINT:
                self._deliver(membership.fail(f"the scheduler was stopped: {error!r}", lost=True))
            raise
        finally:
            if address := Address.here(membership.lr_file):
                address.remove()
            self._sockets.close(flush=True)
        if membership.failure is not None:
            raise JobError(membership.failure)

    def _listen_for_both(self, settings: Settings, cluster: Cluster) -> sockets.Socket:
        if (address := addresses.resolve(cluster.host)) is None:
            raise ConfigError(f"--host is {cluster.host!r}, which has no address")
        socket = self._sockets.listener(data=True)
        try:
            self._door = self._sockets.bind_with_door(socket, addresses.tcp(address, cluster.port))
        except zmq.ZMQError as error:
            raise ConfigError(
                f"cannot listen on {addresses.bracketed(address)}:{cluster.port} (--host, --port): "
                + zmq.strerror(error.errno or 0)
            ) from None
        addresses.warn_if_open(address, settings)
        return socket

    def _listen_on_this_host(self, label: str) -> sockets.Socket:
        socket = self._sockets.listener(data=False)
        try:
            self._sockets.bind(socket, addresses.rendezvous(label))
        except zmq.ZMQError as error:
            raise ConfigError(
                f"worker 0 cannot host its machine's job ({error}). If another job runs here, "
                "give this one another DMLC_PS_ROOT_PORT, or start it with bpslaunch"
            ) from None
        return socket

    def _listen(self, settings: Settings, cluster: Cluster, fd: int | None) -> sockets.Socket:
        address = addresses.resolve(cluster.host)
        if address is None:
            raise ConfigError(f"DMLC_PS_ROOT_URI is {cluster.host!r}, which has no address")
        # Behind NAT, or where the name means loopback, others come by an address that is chosen.
        chosen = addresses.chosen_address(settings)
        candidates = list(dict.fromkeys([address, chosen[0]] if chosen else [address]))
        if not chosen and addresses.is_loopback_only_here(cluster.host, address):
            candidates = [addresses.EVERY]
        socket = self._sockets.listener(data=False, fd=fd)
        for candidate in candidates:
            endpoint = addresses.tcp(candidate, cluster.port)
            try:
                self._sockets.bind(socket, endpoint)
            except zmq.ZMQError as error:
                if error.errno in (errno.EADDRNOTAVAIL, errno.ENODEV):
                    continue
                raise ConfigError(
                    f"the scheduler cannot listen on port {cluster.port} (DMLC_PS_ROOT_PORT) "
                    f"of {candidate}: {zmq.strerror(error.errno or 0)}"
                ) from None
            addresses.warn_if_open(candidate, settings)
            if fd is None:
                log.info("the scheduler listens on %s", endpoint.removeprefix("tcp://"))
        if not socket.getsockopt(zmq.LAST_ENDPOINT):
            raise ConfigError(
                f"DMLC_PS_ROOT_URI is {cluster.host!r}, which is not an address of this host. "
                "Start the scheduler there, or name the address to listen on in DMLC_NODE_HOST"
            )
        return socket

    def _run_once(self, seconds: float) -> None:
        membership, board = self._membership, self._board
        ready = self._sockets.wait(min(seconds, board.seconds_to_next_look()))
        self._deliver(membership.tick(time.monotonic()))
        self.extension.pass_out(board)
        self._read()
        if self._door:
            seen, self._door.seen = self._door.seen, set()
        else:
            seen = {event for event, _ in sockets.events(self._monitor) if self._monitor in ready}
        if zmq.EVENT_DISCONNECTED in seen:
            board.note_closing()
        if not self._has_refused and REFUSALS & seen and self._missing:
            self._has_refused = True
            log.warning("%s", _refused(self._secret_file))
        if losses := board.losses():
            self._read()  # their last words say more than their absence
        for peer, how in losses:
            self._deliver(membership.lose(peer, how))
        while membership.news:
            line = membership.news.pop(0)
            if self._reminds:
                log.info("%s", line)

    def _mind_the_wait(self, now: float) -> None:
        membership = self._membership
        if (missing := membership.missing()) != self._missing:
            if not self._missing:
                self._waiting_since, self._next_reminder = now, now + REMINDER_SECONDS
            self._missing = missing
            self._deliver(membership.to_all({"type": "waiting", "missing": missing}))
        if missing and now - self._waiting_since > self._timeout:
            self._deliver(membership.fail(never_joined(missing, self._timeout)))
        elif missing and self._reminds and now >= self._next_reminder:
            self._next_reminder = now + max(REMINDER_SECONDS, (now - self._waiting_since) / 2)
            log.warning("waiting for %s to join", missing)

    def _see_off(self) -> None:
        """Waits until all have heard its last words. If the job never began, those who are still
        starting get a moment to hear why."""
        more_may_come = not self._membership.running
        seconds = _LATECOMER_SECONDS if more_may_come else _FAREWELL_SECONDS
        deadline = time.monotonic() + (self._timeout if self._membership.finished else seconds)
        while time.monotonic() < deadline:
            self._dismissed = {*filter(self._board.awaits_receipt, self._dismissed)}
            if not (more_may_come or self._dismissed):
                return
            self._run_once(0.02)

    def _read(self) -> None:
        """Takes more than members ever have waiting, but not all of a flood."""
        membership, board = self._membership, self._board
        for arrival in board.receive(4096 + 4 * len(membership.members)):
            peer, is_data, data = arrival
            if is_data:
                self.extension.pass_in(arrival) if self._door else board.forget(peer)
            elif message := {"type": "garbled"} if data is None else control.decode(bytes(data)):
                self._deliver(membership.receive(peer, message))
                if (member := membership.members.get(peer)) and member.request.is_watched:
                    board.trust_launcher(peer)

    def _deliver(self, outbox: Outbox) -> None:
        for peer, message in outbox:
            for each in message["workers"] if message["type"] == "status" else ():
                each["silent_seconds"] = self._board.silence_of(each.pop("peer").encode())
            self._board.send([peer], control.encode(message))
            if message["type"] in ("stop", "abort"):
                self._dismissed.add(peer)
            elif message["type"] == "start":  # the next wait is another, even if for as many
                self._missing = ""


def _membership_for(settings: Settings, cluster: Cluster) -> Membership:
    if settings.min_workers:
        return ElasticMembership(cluster, settings.min_workers, settings.peer_timeout)
    if cluster.is_served:
        return Seating(cluster)
    return Membership(cluster, Origin.own().tell_apart if cluster.by_hand else None)


def _refused(secret_file: str | None) -> str:
    """It may have been a stranger, so the job goes on waiting."""
    fix = "set the same BPSCOMPRESS_SECRET"
    if secret_file:
        fix = f"copy {secret_file} from {gethostname()} to ~/{FILE_NAME}"
    return (
        "the scheduler has turned away a process whose secret is not its own. "
        f"If that was one of this job's, {fix} on every host"
    )


def never_joined(missing: str, timeout: float) -> str:
    return f"{missing} did not join within {timeout:g} s (BPSCOMPRESS_TIMEOUT)"
