"""Joining over `torch.distributed`, with process groups that are ours alone."""

import json
import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from socket import gethostname
from threading import Thread
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from .._errors import JobError
from .._log import listed, log
from .._settings import Place, Settings
from .._version import __version__
from .link import PeerLost
from .scheduler import REMINDER_SECONDS, never_joined

_ROLL_CALL_SECONDS = 2.0


class Group:
    """Gloo carries the sizes. The payloads go by NCCL where the default group does.

    No group is registered with PyTorch, so a script may destroy its own before it ends.
    """

    def __init__(self, settings: Settings) -> None:
        self.rank, self.size = settings.place.rank, settings.place.size
        self._timeout = settings.timeout
        try:
            self._join(settings, timedelta(seconds=settings.timeout))
        except RuntimeError as error:
            raise JobError(f"torch.distributed could not join the job: {_gist(error)}") from None

    def exchange_sizes(self, sizes: NDArray[np.int64]) -> NDArray[np.int64]:
        """A row goes to each rank, and one comes from each."""
        received = np.empty_like(sizes)
        self._start(self._sizes, torch.from_numpy(received), torch.from_numpy(sizes), [], [])()
        return received

    def start_exchange(
        self, data: NDArray[np.uint8], sent: list[int], due: list[int]
    ) -> Callable[[], NDArray[np.uint8]]:
        """Returns a function that waits for what is due."""
        received = np.empty(sum(due), np.uint8)
        ours, theirs = torch.from_numpy(data), torch.from_numpy(received)
        if self._nccl is not None:
            with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
                on_device = torch.empty_like(theirs, device="cuda")
                self._start(self._nccl, on_device, ours.cuda(), due, sent)()
                theirs.copy_(on_device)
            return lambda: received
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

    def close(self) -> None:
        """Hangs up, which peers who still wait notice at once."""
        if self._nccl is not None:
            with suppress(AttributeError, RuntimeError):
                self._nccl.abort()
        del self._sizes, self._up, self._down, self._nccl

    def _join(self, settings: Settings, timeout: timedelta) -> None:
        if dist.is_initialized():
            store = dist.distributed_c10d._get_default_store()
        else:
            store = next(dist.rendezvous("env://", self.rank, self.size, timeout=timeout))[0]
        self._store = dist.PrefixStore(self._meet(dist.PrefixStore("bpscompress", store)), store)
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        if not dist.is_initialized():
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if has_nccl else "gloo",
                store=dist.PrefixStore("default", self._store),
                rank=self.rank,
                world_size=self.size,
            )
        gpus = torch.cuda.device_count() if has_nccl and "nccl" in str(dist.get_backend()) else 0
        own = gethostname(), os.getpid(), __version__, gpus
        self._store.set(f"member/{self.rank}", json.dumps(own))
        members = [json.loads(self._store.get(f"member/{rank}")) for rank in range(self.size)]
        self.labels = [f"worker {r} ({m[0]}, pid {m[1]})" for r, m in enumerate(members)]
        for label, (_, _, release, _) in zip(self.labels, members, strict=True):
            if release != members[0][2]:
                raise JobError(f"{label} has bpscompress {release}, and worker 0 {members[0][2]}")
        hosts = [member[0] for member in members]
        self.place = settings.place if settings.place.local_size else _by_host(self.rank, hosts)

        arguments = self.rank, self.size, timeout
        self._sizes, self._up, self._down = (
            dist.ProcessGroupGloo(dist.PrefixStore(way, self._store), *arguments)
            for way in ("sizes", "up", "down")
        )
        self._nccl = None
        # NCCL needs a GPU for each rank.
        if self.size > 1 and all(gpus >= hosts.count(host) for host, _, _, gpus in members):
            self._stream = torch.cuda.Stream(torch.cuda.current_device() or self.place.local_rank)
            self._nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", self._store), *arguments)

    def _meet(self, store: Any) -> str:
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
        self, group: Any, received: Any, sent: Any, due: list[int], sizes: list[int]
    ) -> Callable[[], None]:
        work = group.alltoall_base(received, sent, due, sizes, dist.AllToAllOptions())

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


def _halves(data: Any, sizes: list[int], rank: int) -> list[tuple[Any, list[int]]]:
    """The shares of the ranks before this one, and of the rest."""
    cut, none = sum(sizes[:rank]), [0] * len(sizes)
    return [(data[:cut], sizes[:rank] + none[rank:]), (data[cut:], none[:rank] + sizes[rank:])]


def _by_host(rank: int, hosts: list[str]) -> Place:
    machines, own = list(dict.fromkeys(hosts)), hosts[rank]
    local = hosts[:rank].count(own), hosts.count(own)
    return Place(rank, len(hosts), *local, machines.index(own), len(machines))


def _gist(error: Exception) -> str:
    """Without the place in Gloo's source, and the advice that follows."""
    line = str(error).partition("\n")[0]
    return (line.partition("] ")[2] if line.startswith("[") else line).partition(". ")[0]
