"""Joining over `torch.distributed`, with process groups that are ours alone."""

import json
import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from socket import gethostname
from threading import Thread
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from .._errors import ConfigError, JobError
from .._log import listed, log
from .._version import __version__
from ..settings import RankInfo, Settings
from . import addresses
from .cables import Outlet, Seals
from .link import PeerLost
from .mesh import Contact, Mesh
from .pool import Pool
from .scheduler import REMINDER_SECONDS, never_joined
from .sealing import Forged, Seal
from .sockets import allow_descriptors

_ROLL_CALL_SECONDS = 2.0
_POOL_BYTES = 128 << 20
_TESTED_WITH = "2.13"

Number = TypeVar("Number", np.uint8, np.int64)


class Gloo:
    """Gloo carries the cycles, whatever the script's own group uses. With a secret they are sealed.

    No group is registered with PyTorch, so a script may destroy its own before it ends.
    """

    def __init__(self, settings: Settings) -> None:
        self.rank, self.size = settings.rank_info.rank, settings.rank_info.size
        self._timeout = settings.timeout
        self._sizes_seal: Seal | None = None
        self._data_seal: Seal | None = None
        self._cable_seals: Seals | None = None
        self.pool = Pool(_POOL_BYTES)
        self.mesh: Mesh | None = None  # unless some ranks cannot connect
        mesh = Mesh(self.pool, settings.shares_memory, _own_address(settings), settings.timeout)
        try:
            if self._join(settings, mesh, timedelta(seconds=settings.timeout)):
                self.mesh = mesh
            elif mesh.obstacle:
                log.warning(
                    "%s %s. So the job's payloads go through Gloo, which takes several round "
                    "trips more for each exchange",
                    self.labels[self.rank],
                    mesh.obstacle,
                )
        except RuntimeError as error:
            raise JobError(f"torch.distributed could not join the job: {_gist(error)}") from None
        finally:
            if self.mesh is None:
                mesh.close()

    def exchange_sizes(self, sizes: NDArray[np.int64]) -> NDArray[np.int64]:
        """A row goes to each rank, and one comes from each."""
        if seal := self._sizes_seal:
            lengths = [sizes[0].nbytes] * self.size
            sealed = self._exchange_evenly(seal.wrap(sizes.view(np.uint8).ravel(), lengths))
            return seal.unwrap(sealed, lengths).view(np.int64).reshape(sizes.shape)
        return self._exchange_evenly(sizes)

    def start_exchange(
        self, data: NDArray[np.uint8], sent: list[int], due: list[int]
    ) -> Callable[[], NDArray[np.uint8]]:
        """Returns a function that waits for what is due. They must be called in order."""
        if (seal := self._data_seal) is None:
            return self._start_unevenly(data, sent, due)
        finish = self._start_unevenly(seal.wrap(data, sent), seal.grown(sent), seal.grown(due))
        return lambda: seal.unwrap(finish(), due)

    def close(self) -> None:
        """Hangs up, which peers who still wait notice at once."""
        del self._sizes, self._up, self._down
        self.pool.trim(wholly=True)

    def _exchange_evenly(self, data: NDArray[Number]) -> NDArray[Number]:
        received = np.empty_like(data)
        self._start(self._sizes, torch.from_numpy(received), torch.from_numpy(data), [], [])()
        return received

    def _start_unevenly(
        self, data: NDArray[np.uint8], sent: list[int], due: list[int]
    ) -> Callable[[], NDArray[np.uint8]]:
        received = np.frombuffer(self.pool.allocate(sum(due)), np.uint8)
        ours, theirs = torch.from_numpy(data), torch.from_numpy(received)
        # Gloo's word that it is ready to receive queues behind what it sends, so one connection
        # would carry a cycle first one way and then the other.
        to_lower, to_higher = _halves(ours, sent, self.rank)
        from_lower, from_higher = _halves(theirs, due, self.rank + 1)  # its own share goes up
        up = self._start(self._up, from_lower[0], to_higher[0], from_lower[1], to_higher[1])
        down = self._start(self._down, from_higher[0], to_lower[0], from_higher[1], to_lower[1])

        def finish() -> NDArray[np.uint8]:
            up()
            down()
            return received

        return finish

    def _join(self, settings: Settings, mesh: Mesh, timeout: timedelta) -> bool:
        """Returns whether the mesh is whole."""
        if dist.is_initialized():
            store = _default_store()
        else:
            store = next(dist.rendezvous("env://", self.rank, self.size, timeout=timeout))[0]
        self._store = dist.PrefixStore(self._meet(dist.PrefixStore("bpscompress", store)), store)
        if not dist.is_initialized():  # for the script, whose DDP may want it
            has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if has_nccl else "gloo",
                store=dist.PrefixStore("default", self._store),
                rank=self.rank,
                world_size=self.size,
            )
        salt = secrets.token_hex(32) if settings.secret else None
        local_size = settings.rank_info.local_size
        own = [gethostname(), os.getpid(), __version__, local_size, mesh.contact, salt]
        self._store.set(f"member/{self.rank}", json.dumps(own))
        members = [json.loads(self._store.get(f"member/{rank}")) for rank in range(self.size)]
        members[self.rank] = own  # whatever the store says, this rank's keys are new
        self.labels = [f"worker {r} ({m[0]}, pid {m[1]})" for r, m in enumerate(members)]
        for label, (_, _, release, *_) in zip(self.labels, members, strict=True):
            if release != members[0][2]:
                raise JobError(f"{label} has bpscompress {release}, and worker 0 {members[0][2]}")
        hosts = [member[0] for member in members]
        place = settings.rank_info if settings.rank_info.local_size else _by_host(self.rank, hosts)
        local_sizes = {member[3] or hosts.count(member[0]) for member in members}
        self.rank_info = replace(place, is_even=len(local_sizes) == 1)

        arguments = self.rank, self.size, timeout
        self._sizes, self._up, self._down = (
            dist.ProcessGroupGloo(dist.PrefixStore(way, self._store), *arguments)
            for way in ("sizes", "up", "down")
        )
        try:
            self._agree_on_keys(settings.secret, members)
            offers = (member[4] for member in members)
            contacts = [Contact(lanes, outlet and Outlet(*outlet)) for lanes, outlet in offers]
            allow_descriptors(1024 + 5 * self.size + 4 * hosts.count(hosts[self.rank]))
            return mesh.connect(self.rank, contacts, self._cable_seals, self._all_agree)
        except JobError:
            self.close()  # Gloo's threads would abort a process that is exiting
            raise

    def _all_agree(self, own: bool) -> bool:
        return bool(self.exchange_sizes(np.full((self.size, 1), own, np.int64)).all())

    def _agree_on_keys(self, secret: str | None, members: list[list[object]]) -> None:
        """Each member has a random salt if it has a secret. The first rows show whose keys fit."""
        rows = np.zeros((self.size, 1), np.int64)
        fix = "Set the same one on all hosts"
        salted = [salt is not None for *_, salt in members]
        if any(salted) and not all(salted):
            self.exchange_sizes(rows)  # so that all have read the store before its host gives up
            has, lacks = (self.labels[salted.index(each)] for each in (True, False))
            raise JobError(f"{has} has a BPSCOMPRESS_SECRET, and {lacks} has none. {fix}")
        if secret:
            job = json.dumps(members).encode()
            self._sizes_seal, self._data_seal, pushes, results = (
                Seal(secret, job, purpose, self.rank, self.labels, self.pool.allocate)
                for purpose in ("sizes", "data", "pushes", "results")
            )
            self._cable_seals = Seals(pushes, results)
            try:
                self.exchange_sizes(rows)
            except Forged as error:
                raise JobError(
                    f"the BPSCOMPRESS_SECRET of {error.sender} is not that of "
                    f"{self.labels[self.rank]}. {fix}"
                ) from None

    def _meet(self, store: dist.Store) -> str:
        """Agrees on a name for this job, since the store outlasts restarts and holds old keys."""
        began = reminded = time.monotonic()
        own, absent = secrets.token_hex(8), list(range(1, self.size))
        store.set(f"hello/{self.rank}", own)
        while True:
            if self.rank == 0:
                for rank in (rank for rank in absent if store.check([f"hello/{rank}"])):
                    store.set(f"reply/{store.get(f'hello/{rank}').decode()}", own)
                absent = [rank for rank in absent if not store.check([f"{own}/{rank}"])]
                if not absent:
                    return own
            elif store.check([f"reply/{own}"]):
                job: str = store.get(f"reply/{own}").decode()
                store.set(f"{job}/{self.rank}", "")
                return job
            missing = (
                "worker 0" if self.rank else f"worker{'s' * (len(absent) > 1)} {listed(absent)}"
            )
            if (now := time.monotonic()) > began + self._timeout:
                raise JobError(never_joined(missing, self._timeout))
            if now > reminded + REMINDER_SECONDS:
                reminded = now
                log.warning("waiting for %s to join", missing)
            time.sleep(min(max((now - began) / 10, 0.005), 0.25))

    def _start(
        self,
        group: dist.ProcessGroupGloo,
        received: torch.Tensor,
        sent: torch.Tensor,
        due: list[int],
        sizes: list[int],
    ) -> Callable[[], None]:
        # PyTorch's stubs leave this method out.
        work = group.alltoall_base(received, sent, due, sizes, dist.AllToAllOptions())  # type: ignore[attr-defined]

        def wait() -> None:
            try:
                work.wait()
            except RuntimeError as error:
                raise PeerLost(self._blame(_gist(error))) from None

        return wait

    def _blame(self, gist: str) -> str:
        """Gloo knows addresses, not ranks. So those who are left call the roll."""
        absent: list[int] = []

        def call_the_roll() -> None:
            deadline = time.monotonic() + _ROLL_CALL_SECONDS
            with suppress(RuntimeError):
                self._store.set(f"alive/{self.rank}", "")
                ranks = list(range(self.size))
                while ranks and time.monotonic() < deadline:
                    ranks = [rank for rank in ranks if not self._store.check([f"alive/{rank}"])]
                    time.sleep(0.02)
                absent.extend(ranks)

        if self.size == 2:
            absent.append(1 - self.rank)
        else:  # the store may be gone too, or frozen
            (caller := Thread(target=call_the_roll, daemon=True)).start()
            caller.join(_ROLL_CALL_SECONDS + 1)
        who = listed((self.labels[rank] for rank in absent), 4) if absent else "a worker"
        return (
            f"{who} died, was cut off, or has been silent for {self._timeout:g} s "
            f"(BPSCOMPRESS_TIMEOUT). torch.distributed says: {gist}"
        )


def _own_address(settings: Settings) -> str | None:
    """The one that Gloo takes, so that cables use the network that the user has meant. There is
    none if Gloo has been told to use more than plain TCP, such as its TLS."""
    if settings.gloo_transport != "TCP":
        return None
    if settings.gloo_interface:
        return addresses.address_of(settings.gloo_interface)
    return addresses.own_by_name()


def _default_store() -> dist.Store:
    """No public call that every supported release has gives the store of the script's group."""
    if (get := getattr(dist.distributed_c10d, "_get_default_store", None)) is None:
        raise ConfigError(
            "bpscompress needs torch.distributed.distributed_c10d._get_default_store, which "
            f"PyTorch {torch.__version__} does not have. It was tested with PyTorch "
            f"{_TESTED_WITH}; install that, or a newer bpscompress"
        )
    store: dist.Store = get()
    return store


def _halves(
    data: torch.Tensor, sizes: list[int], rank: int
) -> list[tuple[torch.Tensor, list[int]]]:
    """The shares of the ranks before this one, and of the rest."""
    cut, none = sum(sizes[:rank]), [0] * len(sizes)
    return [(data[:cut], sizes[:rank] + none[rank:]), (data[cut:], none[:rank] + sizes[rank:])]


def _by_host(rank: int, hosts: list[str]) -> RankInfo:
    machines, own = list(dict.fromkeys(hosts)), hosts[rank]
    local = hosts[:rank].count(own), hosts.count(own)
    return RankInfo(rank, len(hosts), *local, machines.index(own), len(machines))


def _gist(error: Exception) -> str:
    """Without the place in Gloo's source, and the advice that follows."""
    line = str(error).partition("\n")[0]
    return (line.partition("] ")[2] if line.startswith("[") else line).partition(". ")[0]
