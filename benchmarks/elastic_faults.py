"""The faults that a job with a minimum of workers must outlast. `faults.py --elastic` runs this.

Each job has `serve` and four workers, which take local steps and join through a tunnel each. A
third of the faults are followed by another before the job has recovered. Workers that have gone are
replaced. It is a problem if the job does not come back to four training workers, if a process fails
that was not struck, if two workers' agreed weights differ after any round, if the job goes back by
more than a round, or if a file or a process is left.
"""

import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from bpscompress.bench.cluster import environment
from bpscompress.bench.network import free_port
from bpscompress.launch.processes import Child, Supervisor
from bpscompress.runtime.hosting import own_module
from bpscompress.settings.secret import new_secret

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from jobs import processes_using
from proxy import Proxy
from sites import events_in, trainee

WORKERS, LEAST, PEER_TIMEOUT, HANG, FAULTS_IN_A_JOB = 4, 2, 2, 40, 15
RECIPES = [
    {},
    {"every": 4, "fragments": 2},
    {"codec": "randomk k=10%", "delay": 0},
    {"every": "auto"},
    {"every": "60ms"},
]
HARMLESS = ("reset", "outage", "moved")  # no worker may drop out for these
KINDS = ("killed", "warned", "frozen", "cut off", "server", *HARMLESS)


@dataclass(eq=False)
class Worker:
    launcher: Child
    tunnel: Proxy
    events: list[dict] = field(default_factory=list)
    is_doomed: bool = False

    @property
    def pid(self) -> int | None:
        """That of the script, which may be starting still."""
        launcher = self.launcher.process.pid
        with suppress(OSError):
            children = Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()
            return int(children[1]) if len(children) > 1 else None  # the first is its guardian
        return None


class Job:
    def __init__(self, rng: random.Random, stack: ExitStack) -> None:
        self.rng, self.recipe, self.port, self._stack = rng, rng.choice(RECIPES), free_port(), stack
        self.problems: list[str] = []
        self.pauses: list[tuple[str, float]] = []
        self.workers: dict[str, Worker] = {}
        self.logs: defaultdict[str, str] = defaultdict(str)
        self._restarts: list[float] = []
        self._later: list[tuple[float, Callable[[], object]]] = []
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (self.folder / "tmp").mkdir()
        self._supervisor = stack.enter_context(Supervisor(self._hear))
        self._env = environment() | {
            "BPSCOMPRESS_SECRET": new_secret(),
            "BPSCOMPRESS_PEER_TIMEOUT": str(PEER_TIMEOUT),
            "OPENBLAS_NUM_THREADS": "1",
            "TMPDIR": str(self.folder / "tmp"),
        }
        self._serve()

    @property
    def living(self) -> list[Worker]:
        return [x for x in self.workers.values() if not x.is_doomed and x.launcher.status is None]

    def strike(self, kinds: list[str]) -> None:
        self._wait(self.rng.uniform(0, 0.2))
        began, spared = time.time(), self.living
        for number, kind in enumerate(kinds):
            if number:  # the second may also find a newcomer on its way in
                self._replace()
                self._wait(self.rng.choice([0, 0, self.rng.uniform(0, 1.5)]))
            victim = self.rng.choice(self.living)
            self._inflict(kind, victim)
            spared = [each for each in spared if each is not victim]
        if len(kinds) == 1:  # so that starting a process does not count as a pause
            self._until(lambda: all(self._steps_since(x, began + 0.1) > 10 for x in spared))
        self.recover()
        if len(kinds) == 1 and not self.problems:
            events = [x for x in spared[0].events if x["time"] > began - 0.05]
            gaps = (b["time"] - a["time"] for a, b in pairwise(events))
            self.pauses.append((kinds[0], max(gaps, default=0)))
            if kinds[0] in HARMLESS and any(each["size"] != WORKERS for each in events):
                self.problems.append(f"a worker dropped out for the fault {kinds[0]!r}")

    def recover(self) -> None:
        self._until(lambda: not self._later)
        self._replace()
        since = time.time()

        def is_whole() -> bool:
            leaving = (
                x for x in self.workers.values() if x.is_doomed and x.launcher.status is None
            )
            return not any(leaving) and all(
                self._steps_since(each, since) > 10 and each.events[-1]["size"] == WORKERS
                for each in self.living
            )

        self._until(is_whole)
        for tag, each in self.workers.items():
            if not each.is_doomed and each.launcher.status is not None:
                self.problems.append(f"{tag} {each.launcher.ending}")

    def finish(self) -> None:
        living = self.living
        (self.folder / "stop").touch()
        ending = [self._server, *(each.launcher for each in living)]
        self._until(lambda: all(each.gone and not each.open_streams for each in ending))
        self.problems += [f"{x.tag} {x.ending}" for x in ending if x.status]
        if len({(x.events[-1]["event"], x.events[-1]["agreed"]) for x in living}) != 1:
            self.problems.append("the workers have ended with different weights")
        self._until(lambda: not processes_using(self.folder / "tmp"))
        self.problems += [f"{path.name} is left" for path in (self.folder / "tmp").iterdir()]

    def compare_replicas(self) -> int:
        """Returns the number of rounds that several workers have seen."""
        seen = defaultdict(dict)
        for tag, each in self.workers.items():
            for event in each.events:
                # A round that only a dying worker has heard of is done again after a restart.
                restarts = sum(moment < event["time"] for moment in self._restarts)
                seen[restarts, event["version"]][tag] = event["agreed"]
            if any(b["version"] < a["version"] - 2 for a, b in pairwise(each.events)):
                self.problems.append(f"{tag} has gone back")
            if "differ" in self.logs[tag]:
                self.problems.append(f"{tag} had to mend a replica")
        if differing := [key for key, found in seen.items() if len({*found.values()}) > 1]:
            self.problems.append(f"replicas differ after {len(differing)} rounds: {differing[0]}")
        return sum(len(found) > 1 for found in seen.values())

    def _inflict(self, kind: str, victim: Worker) -> None:
        pid, tunnel, past_the_timeout = victim.pid, victim.tunnel, PEER_TIMEOUT + 2.5
        match kind:
            case "killed" if pid:
                victim.is_doomed = True
                os.kill(pid, signal.SIGKILL)
            case "killed" | "warned":
                victim.is_doomed = True
                victim.launcher.process.terminate()
            case "frozen" if pid:
                os.kill(pid, signal.SIGSTOP)
                self._after(past_the_timeout, lambda: os.kill(pid, signal.SIGCONT))
            case "frozen" | "cut off":
                tunnel.stall()
                self._after(past_the_timeout, tunnel.resume)
            case "server" if self._server.status is None:
                self._server.process.kill()
                self._supervisor.wait([self._server], 5)
                self._after(self.rng.uniform(0, 0.5), self._serve)
            case "outage" if tunnel.is_listening and self.rng.random() < 0.5:
                tunnel.stop()
                self._after(self.rng.uniform(0, PEER_TIMEOUT * 0.8), tunnel.start)
            case "outage":
                tunnel.stall()
                self._after(self.rng.uniform(0, PEER_TIMEOUT * 0.8), tunnel.resume)
            case "moved":
                tunnel.swallow()
            case _:
                tunnel.reset()

    def _serve(self) -> None:
        counts = "--workers", str(WORKERS), "--min-workers", str(LEAST)
        where = "--host", "127.0.0.1", "--port", str(self.port)
        command = own_module("bpscompress", "serve", *where, *counts)
        self._restarts.append(time.time() + 0.2)  # it takes longer than that to start
        self._server = self._supervisor.start("serve", command, self._env)

    def _replace(self) -> None:
        while len(self.living) < WORKERS:
            tag, tunnel = f"host {len(self.workers)}", self._stack.enter_context(Proxy(self.port))
            script = trainee(stop=str(self.folder / "stop"), pause=0.015, **self.recipe)
            command = own_module("bpscompress", "join", f"127.0.0.1:{tunnel.port}", "--", *script)
            self.workers[tag] = Worker(self._supervisor.start(tag, command, self._env), tunnel)

    def _hear(self, tag: str, _is_error: bool, line: bytes) -> None:
        if tag in self.workers and (events := events_in(line.decode())):
            self.workers[tag].events += events
        else:
            self.logs[tag] += f"{time.time() % 1000:7.2f} {line.decode()}"

    def _steps_since(self, worker: Worker, moment: float) -> int:
        return sum(each["time"] > moment for each in worker.events[-20:])

    def _after(self, seconds: float, action: Callable[[], object]) -> None:
        self._later.append((time.monotonic() + seconds, action))

    def _wait(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self._until(lambda: time.monotonic() >= end)

    def _until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + HANG
        while not condition() and not self.problems:
            self._supervisor.pump()
            for due in [each for each in self._later if each[0] <= time.monotonic()]:
                self._later.remove(due)
                with suppress(ProcessLookupError):
                    due[1]()
            if self._supervisor.signals:
                sys.exit(128 + self._supervisor.signals[0])
            if time.monotonic() > deadline:
                self.problems.append("the job hangs")


def run(faults: int, seed: int) -> int:
    struck, pauses = defaultdict(lambda: [0, 0]), defaultdict(list)
    done = rounds = problems = 0
    while done < faults:
        rng, last, history = (
            random.Random(f"{seed} {done}"),
            min(done + FAULTS_IN_A_JOB, faults),
            [],
        )
        with ExitStack() as stack:
            job = Job(rng, stack)
            job.recover()
            while done < last and not job.problems:
                kinds = rng.choices(KINDS, k=min(rng.choice([1, 1, 2]), last - done))
                history.append(" with ".join(kinds))
                job.strike(kinds)
                for kind in kinds:
                    struck[kind][len(kinds) - 1] += 1
                done += len(kinds)
            if not job.problems:
                job.finish()
            rounds += job.compare_replicas()
        print(
            f"{done:3} {job.recipe}: {', '.join(history)}", *job.problems, sep="\n    ", flush=True
        )
        for tag, text in job.logs.items() if job.problems else ():
            print(f"--- {tag}\n{text[-1500:]}")
        for kind, seconds in job.pauses:
            pauses[kind].append(seconds)
        problems += len(job.problems)
        done += not history
    print(f"\n{'':9}{'alone':>7}{'in pairs':>10}  the others' longest pause: median, and worst")
    for kind in KINDS:
        own = pauses[kind] or [0]
        counts = f"{struck[kind][0]:7}{struck[kind][1]:10}"
        print(f"{kind:9}{counts}  {statistics.median(own):.2f} s, {max(own):.2f} s")
    print(f"{rounds:,} rounds were compared between workers; {problems} problems")
    return int(problems > 0)
