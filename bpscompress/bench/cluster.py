"""Runs a benchmark's processes on its hosts, and collects what its workers report."""

import json
import os
import pickle
import signal
import sys
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.spawn import import_main_path
from pathlib import Path
from typing import NamedTuple, ParamSpec, TypeVar

from .._errors import ConfigError, Error
from ..launch.processes import Child, Supervisor
from ..runtime.hosting import own_module
from ..runtime.signals import Signalled
from ..settings import JOB_FOLDER, MXNET_OVERLAP, WHOLE_JOB, read_settings, usable_cores
from ..settings.secret import new_secret
from .network import Host, free_port, network

P = ParamSpec("P")
Record = TypeVar("Record")

REPORT = "report "
_PIDS = "_BPSCOMPRESS_BENCH_PIDS"
_RANKS = ("DMLC_", "BYTEPS_LOCAL_", "BYTEPS_GLOBAL_RANK", WHOLE_JOB)
_SECURITY = ("BPSCOMPRESS_SECRET", "BPSCOMPRESS_INSECURE")
_LAUNCHERS = ("TORCHELASTIC_", "WORLD_SIZE", "OMPI_", "PMI_", "PALS_", "SLURM_STEP_", "HOROVOD_")


def calling(function: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> list[str]:
    """A command that calls a function of this package, or of the script that is running."""
    script = os.path.abspath(sys.argv[0]) if function.__module__ == "__main__" else ""
    return own_module(__name__, script, pickle.dumps((function, args, kwargs)).hex())


def report(**record: object) -> None:
    """Sends a record from a worker to the listener of whoever started it."""
    print(REPORT + json.dumps(record), flush=True)


def pid_of(tag: str) -> int:
    """For a worker that measures the scheduler or the first server."""
    return int(json.loads(os.environ[_PIDS])[tag])


def megabytes(pid: int, field: str) -> float:
    """A figure of a process's memory, such as VmRSS."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"\n{field}:")[2].split()[0]) * 1024 / 1e6


class Process(NamedTuple):
    tag: str
    host: Host
    command: Sequence[str]
    env: Mapping[str, str]


@dataclass(frozen=True)
class Cluster:
    """The hosts of the workers and of the servers. The scheduler shares the first server's."""

    workers: list[Host]
    servers: list[Host]
    encrypted: bool = True
    shares_memory: bool = True  # within a host, unless the environment forbids it

    def run(self, command: Sequence[str], listener: Callable[[Record], object]) -> None:
        """Runs one bpscompress job, with `command` as each worker."""
        env = {"BYTEPS_FORCE_DISTRIBUTED": "1", WHOLE_JOB: "bpscompress bench"}
        if self.encrypted:
            env["BPSCOMPRESS_SECRET"] = new_secret()
        else:
            env["BPSCOMPRESS_INSECURE"] = "1"
        if not self.shares_memory:
            env["BPSCOMPRESS_SHARED_MEMORY"] = "0"
        roles = {role: own_module("bpscompress", role) for role in ("scheduler", "server")}
        supervise(self.with_roles(roles | {"worker": command}, env), listener)

    def as_ranks(
        self, command: Sequence[str], env: Mapping[str, str], per_host: int = 1
    ) -> list[Process]:
        """A job as torchrun's variables describe it."""
        hosts, processes = self.workers, []
        shared = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": free_port(), **env}
        shared |= {"WORLD_SIZE": len(hosts) * per_host, "LOCAL_WORLD_SIZE": per_host}
        for rank in range(len(hosts) * per_host):
            number, local_rank = divmod(rank, per_host)
            own = {"RANK": rank, "LOCAL_RANK": local_rank, "GROUP_RANK": number} | shared
            own |= {"GROUP_WORLD_SIZE": len(hosts), "GLOO_SOCKET_IFNAME": hosts[number].interface}
            texts = {name: str(value) for name, value in own.items()}
            processes.append(Process(f"worker {rank}", hosts[number], command, texts))
        return processes

    def with_roles(
        self, commands: Mapping[str, Sequence[str]], env: Mapping[str, str]
    ) -> list[Process]:
        """A job as the DMLC_* variables describe it, which MXNet's own servers read too."""
        shared = {
            "DMLC_PS_ROOT_URI": self.servers[0].address,
            "DMLC_PS_ROOT_PORT": str(free_port()),
            "DMLC_NUM_WORKER": str(len(self.workers)),
            "DMLC_NUM_SERVER": str(len(self.servers)),
            **env,
        }
        hosts = {"scheduler": self.servers[:1], "server": self.servers, "worker": self.workers}
        processes = []
        for role, role_hosts in hosts.items():
            for number, host in enumerate(role_hosts):
                own = {"DMLC_ROLE": role, "DMLC_NODE_HOST": host.address}
                if role == "worker":
                    own["DMLC_WORKER_ID"] = str(number)
                # Their local ranks are all 0, so all would write the same trace.
                if role != "worker" or number > 0:
                    own["BYTEPS_TRACE_ON"] = "0"
                processes.append(Process(f"{role} {number}", host, commands[role], shared | own))
        return processes


def supervise(processes: Sequence[Process], listener: Callable[[Record], object]) -> None:
    """Returns when the workers have ended well, and raises `Error` with their last words."""
    said: dict[str, deque[str]] = {process.tag: deque(maxlen=6) for process in processes}
    patience, heard = read_settings("worker", environment()).timeout, time.monotonic()

    def hear(tag: str, is_error: bool, line: bytes) -> None:
        nonlocal heard
        text = line.decode(errors="replace").rstrip()
        if not is_error and text.startswith(REPORT):
            heard = time.monotonic()
            listener(json.loads(text.removeprefix(REPORT)))
        elif text:
            said[tag].append(text)

    # Every process sees all the cores, but has only its share of them.
    threads = str(min(max(usable_cores() // len(processes), 1), 4))
    defaults = dict.fromkeys(("BPSCOMPRESS_THREADS", "OMP_NUM_THREADS"), threads)
    env = defaults | dict([MXNET_OVERLAP]) | environment()
    with Supervisor(hear) as supervisor:
        env[JOB_FOLDER] = supervisor.folder
        children: list[Child] = []
        for each in processes:
            env[_PIDS] = json.dumps({child.tag: child.process.pid for child in children[:2]})
            command = [*each.host.enter, *each.command]
            children.append(supervisor.start(each.tag, command, env | dict(each.env)))
        workers = [child for child in children if child.tag.startswith("worker")]
        while not supervisor.signals and not any(child.status for child in children):
            if all(worker.gone for worker in workers) or time.monotonic() > heard + patience:
                break
            supervisor.pump()
        failed = [child for child in supervisor.ended if child.status]
        finished = all(worker.status == 0 for worker in workers)
        supervisor.wait(children, 1 if finished or failed else 0)
        supervisor.stop(children, signal.SIGKILL, 5)
    if supervisor.signals:
        raise Signalled(supervisor.signals[0])
    if failed:
        raise Error("\n  ".join([f"{failed[0].tag} {failed[0].ending}", *said[failed[0].tag]]))
    if not finished:
        raise Error(f"no step ended in {patience:g} s (BPSCOMPRESS_TIMEOUT)")


@contextmanager
def cluster(
    link: float | None,
    workers: int,
    servers: int,
    colocate: bool = False,
    encrypted: bool = True,
    round_trip: float = 0.0,
    shares_memory: bool = True,
) -> Iterator[Cluster]:
    """With `colocate`, the servers share the first workers' hosts."""
    with network(link, workers if colocate else workers + servers, round_trip) as hosts:
        of_servers = hosts[:servers] if colocate else hosts[workers:]
        yield Cluster(hosts[:workers], of_servers, encrypted, shares_memory)


def server_count(args: Namespace, workers: int) -> int:
    servers: int = args.servers or (workers if args.colocate else 1)
    if args.colocate and servers > workers:
        raise ConfigError(f"--colocate: {servers} servers do not fit on {workers} workers' hosts")
    return servers


def environment() -> dict[str, str]:
    """Ours, without what would describe another job."""
    others = (*_RANKS, *_SECURITY, *_LAUNCHERS)
    return {name: value for name, value in os.environ.items() if not name.startswith(others)}


def _main(script: str, call: str) -> None:
    if script:
        import_main_path(script)
    function, args, kwargs = pickle.loads(bytes.fromhex(call))
    function(*args, **kwargs)


if __name__ == "__main__":
    _main(*sys.argv[1:])
