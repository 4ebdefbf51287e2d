"""Strikes jobs with faults at random moments, and checks what the manual promises.

    python benchmarks/faults.py --faults 100 --seed 0
    python benchmarks/faults.py --elastic --faults 300 --seed 0

The first kills, freezes or cuts off one process in job after job, each of which must fail. A job
has three workers, two servers and a scheduler, each in a network namespace. The workers check every
result against NumPy, and save checkpoints as they go. It exits with 1 if a process hangs, is late,
blames another, gets a wrong result, or leaves a file or a broken checkpoint.

With --elastic the jobs must go on instead. `elastic_faults.py` describes that.
"""

import argparse
import itertools
import os
import random
import signal
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import bpscompress as bps
from bpscompress.bench.cluster import Cluster, calling, environment
from bpscompress.bench.network import cut, network
from bpscompress.checkpoint.files import INDEX
from bpscompress.checkpoint.loading import open_checkpoint
from bpscompress.launch.processes import Child, Supervisor
from bpscompress.runtime.hosting import own_module
from bpscompress.settings.secret import new_secret

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from reference import CODECS, STATEFUL, Exchange, gradient  # the arithmetic, written in NumPy

WORKERS, SERVERS, ROUNDS = 3, 2, 60
SIZE, PARTITION = 20_000, 6000
PEER_TIMEOUT, TIMEOUT, HANG = 3, 12, 40
ALLOWED = {"kill": 5, "freeze": PEER_TIMEOUT + 5, "cut": PEER_TIMEOUT + 5}
# The line that begins each phase, and the longest wait after it.
PHASES = {
    "start": ("the scheduler listens", 0.8),
    "rounds": ("training", 1.0),
    "shutdown": ("all rounds done", 0.15),
}


def work(folder: str) -> None:
    bps.init()
    references = {}
    for name in ("none", "onebit", "topk"):
        bps.declare(name, **CODECS[name], **STATEFUL)
        references[name] = Exchange(CODECS[name] | STATEFUL, WORKERS, SIZE, PARTITION, name)
    print("training")
    for step in range(ROUNDS):
        gradients, lr = [gradient(SIZE, rank, step) for rank in range(WORKERS)], 1 / (1 + step)
        handles = [bps.push_pull_async(gradients[bps.rank()].copy(), n, lr=lr) for n in references]
        for handle, reference in zip(handles, references.values(), strict=True):
            right = np.array_equal(handle.wait(), reference.push_pull(gradients, lr))
            print("right" if right else "WRONG")
        if step % 5 == 0:
            bps.save_state(folder)
    print("all rounds done")
    time.sleep(0.04 * (1 + bps.rank()))
    bps.shutdown()


class Trial:
    def __init__(self, rng: random.Random) -> None:
        self.fault = rng.choice(list(ALLOWED))
        self.phase = rng.choice(["start", "rounds", "rounds", "shutdown"])
        self.delay = rng.uniform(0, PHASES[self.phase][1])
        self.index = rng.randrange(1 + SERVERS + WORKERS)
        self.said: defaultdict[str, str] = defaultdict(str)
        self.took: dict[Child, float] = {}
        self.problems: list[str] = []

    def run(self) -> None:
        def hear(tag: str, _is_error: bool, line: bytes) -> None:
            self.said[tag] += line.decode()

        with network(1e9, 1 + SERVERS + WORKERS) as hosts, Supervisor(hear) as supervisor:
            folder = Path(supervisor.folder)
            (folder / "tmp").mkdir()
            env = {
                "DMLC_PS_ROOT_URI": hosts[0].address,
                "BPSCOMPRESS_SECRET": new_secret(),
                "BPSCOMPRESS_PEER_TIMEOUT": str(PEER_TIMEOUT),
                "BPSCOMPRESS_TIMEOUT": str(TIMEOUT),
                "BYTEPS_PARTITION_BYTES": str(4 * PARTITION),
                "BYTEPS_LOG_LEVEL": "DEBUG",
                "PYTHONUNBUFFERED": "1",
                "TMPDIR": str(folder / "tmp"),
            }
            commands = {role: own_module("bpscompress", role) for role in ("scheduler", "server")}
            commands["worker"] = calling(work, str(folder))
            roles = Cluster(hosts[1 + SERVERS :], hosts[1 : 1 + SERVERS]).with_roles(commands, env)
            children = [
                supervisor.start(
                    role.tag,
                    [*host.enter, *role.command],
                    environment() | dict(role.env) | {"DMLC_NODE_HOST": host.address},
                )
                for role, host in zip(roles, hosts, strict=True)
            ]
            self.victim, began = children[self.index], time.monotonic()
            while not any(PHASES[self.phase][0] in text for text in self.said.values()):
                if time.monotonic() > began + HANG:
                    sys.exit(f"the job did not get that far without a fault: {dict(self.said)}")
                supervisor.pump()
            supervisor.wait(children, self.delay)
            self.joined = {c for c in children if "has answered" in self.said[c.tag]} | {
                children[0]
            }
            if self.fault == "cut":
                for host in (host for host in hosts if host != hosts[self.index]):
                    cut(hosts[self.index], host)
            elif self.victim.status is None:
                number = signal.SIGKILL if self.fault == "kill" else signal.SIGSTOP
                os.kill(self.victim.process.pid, number)
            self._await_the_end(supervisor, children)
            self._judge(children, folder)

    def _await_the_end(self, supervisor: Supervisor, children: list[Child]) -> None:
        began = time.monotonic()
        awaited = [c for c in children if c is not self.victim or self.fault == "cut"]
        while len(self.took) < len(awaited) and time.monotonic() < began + HANG:
            supervisor.pump()
            for child in (child for child in awaited if child.status is not None):
                self.took.setdefault(child, time.monotonic() - began)
        self.problems += [f"{child.tag} hangs" for child in awaited if child not in self.took]
        supervisor.stop(children, signal.SIGKILL, 5)
        while any(child.open_streams for child in children):
            supervisor.pump()

    def _judge(self, children: list[Child], folder: Path) -> None:
        complete = all("all rounds done" in self.said[child.tag] for child in children[-WORKERS:])
        name = f"pid {self.victim.process.pid})" if self.index else "the scheduler at"
        for child, seconds in self.took.items():
            said = self.said[child.tag]
            cause = said.rpartition("JobError")[2] if "JobError" in said else None
            if child.status == 0 and not (complete or "all rounds done" in said):
                self.problems.append(f"{child.tag} claims success")
            elif child.status and (child.status != 1 or cause is None):
                self.problems.append(f"{child.tag} {child.ending}: {said[-500:]}")
            elif child.status and self.can_know(child):
                if name not in cause:
                    self.problems.append(f"{child.tag} does not name the culprit{cause}")
                if seconds > ALLOWED[self.fault]:
                    self.problems.append(f"{child.tag} took {seconds:.1f} s")
        self.problems += [
            f"{tag} got a wrong result" for tag, s in self.said.items() if "WRONG" in s
        ]
        self.problems += [f"{path.name} is left" for path in (folder / "tmp").iterdir()]
        if (folder / INDEX).exists():
            with ExitStack() as stack:
                saved = open_checkpoint(folder, stack)
                saved.verify(range(saved.contents.workers))  # raises unless it is whole

    def can_know(self, child: Child) -> bool:
        """To those who have not met, a fault looks like a slow start, and they wait for TIMEOUT."""
        return child is not self.victim and {child, self.victim} <= self.joined


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--elastic", action="store_true")
    args = parser.parse_args()
    if args.elastic:
        import elastic_faults

        return elastic_faults.run(args.faults, args.seed)
    rng, trials = random.Random(args.seed), []
    for number in range(args.faults):
        trials.append(trial := Trial(rng))
        trial.run()
        statuses = "".join(str(child.status) for child in trial.took)
        print(f"{number:3} {trial.fault:7}{trial.victim.tag:12}{trial.phase:9}", end="")
        print(
            f"{max(trial.took.values(), default=HANG):5.1f} s  {statuses}",
            *trial.problems,
            flush=True,
        )

    print(f"\n{'':8}{'start':>9}{'rounds':>9}{'shutdown':>9}{'slowest':>9}{'allowed':>9}")
    for fault, allowed in ALLOWED.items():
        own = [trial for trial in trials if trial.fault == fault]
        counts = "".join(f"{sum(t.phase == phase for t in own):9}" for phase in PHASES)
        times = [s for t in own for child, s in t.took.items() if t.can_know(child)]
        print(f"{fault:8}{counts}{max(times, default=0):7.1f} s{allowed:7} s")
    said = itertools.chain.from_iterable(trial.said.values() for trial in trials)
    unmet = sum(trial.victim not in trial.joined for trial in trials)
    problems = sum(len(trial.problems) for trial in trials)
    print(f"{unmet} struck a process that had not joined, so the others waited {TIMEOUT} s for it")
    print(f"{sum(text.count('right') for text in said):,} results were right; {problems} problems")
    return int(problems > 0)


if __name__ == "__main__":
    sys.exit(main())
