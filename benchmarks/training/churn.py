"""Trains the language model while one worker after another is killed and replaced.

    python benchmarks/training/churn.py undisturbed local
    python benchmarks/training/churn.py local torchft --steps 2000 --period 500 --gap 250

All run on one loopback. A replacement has imported PyTorch beforehand, so that starting it does not
take the others' cores. The time that an event costs is what a survivor's slowest step after it took
beyond a usual one, and likewise any other that took over five times as long, and all that it redid.
"""

import argparse
import json
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from bpscompress.bench.cluster import REPORT, calling, environment, report
from bpscompress.bench.network import free_port, network
from bpscompress.bench.steps import Meter
from bpscompress.launch.processes import Supervisor
from bpscompress.runtime.hosting import own_module
from bpscompress.settings.secret import new_secret

sys.path.insert(0, str(Path(__file__).parent))  # for the workers, which do not start from here

WORKERS, LEAST, DILOCO_STEPS, PATIENCE = 4, 2, 100, 150
Record = dict[str, Any]


@contextmanager
def local(
    net: Any, optimizer: Any, seat: int, port: int
) -> Iterator[Callable[[], tuple[int, int]]]:
    """Yields a function that gives the job's step and this worker's share of the data."""
    import bpscompress.torch as bps

    with bps.LocalSteps(net, optimizer) as sync:
        seat = bps.rank()
        yield lambda: (sync.step, seat)


@contextmanager
def torchft(
    net: Any, optimizer: Any, seat: int, port: int
) -> Iterator[Callable[[], tuple[int, int]]]:
    import torch
    from torchft import Manager, ProcessGroupGloo
    from torchft.checkpointing.pg_transport import PGTransport
    from torchft.local_sgd import DiLoCo

    def load(state: Record) -> None:
        net.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = ProcessGroupGloo()
    manager = Manager(
        group,
        load,
        lambda: {"model": net.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=LEAST,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://127.0.0.1:{port}",
        replica_id=f"worker{seat}",
        hostname="127.0.0.1",
        checkpoint_transport=PGTransport(group, timedelta(seconds=60), torch.device("cpu")),
        init_sync=False,  # all workers have the same seed
    )
    outer = torch.optim.SGD(net.parameters(), 0.7, 0.9, nesterov=True)
    with DiLoCo(manager, [net], optimizer, outer, DILOCO_STEPS) as diloco:
        yield lambda: (manager.current_step() * DILOCO_STEPS + diloco._local_step, seat)


def lighthouse(port: int) -> None:
    from torchft.coordination import LighthouseServer

    # That is the wait in torchft's README. With its default, slow workers keep missing the quorum.
    server = LighthouseServer(f"127.0.0.1:{port}", LEAST, join_timeout_ms=10_000)
    signal.pause()
    server.shutdown()


def work(method: str, steps: int, port: int, cue: str) -> None:
    import torch
    from tasks import TASKS, schedule

    import bpscompress.torch  # noqa: F401

    if method == "torchft":
        import torchft as _  # noqa: F401
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    task = TASKS["english"]
    held_out, rows = task.rows().tensor_split([task.held_out])
    order = torch.randperm(len(rows))[: steps * WORKERS * task.batch].view(steps, WORKERS, -1)
    (optimizer,) = task.optimizers(net := task.model(), task.lr)
    net(rows[:2]).backward()
    report(pid=os.getpid())
    while not Path(cue).exists():
        time.sleep(0.01)
    way = torchft if method == "torchft" else local
    with way(net, optimizer, int(Path(cue).read_text()), port) as place:
        while (step := place()[0]) < steps:
            optimizer.param_groups[0]["lr"] = task.lr * schedule(step, steps)
            optimizer.zero_grad()
            net(rows[order[step, place()[1]]]).backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            report(step=place()[0], time=time.time())
    with torch.no_grad():
        loss = sum(net(part).item() * len(part) for part in held_out.split(128)) / len(held_out)
    report(loss=loss, megabytes=Meter("lo").read() / 1e6)


class Run:
    def __init__(self, method: str, args: argparse.Namespace) -> None:
        self.records: list[list[Record]] = []  # for each worker that was ever started
        self.events: list[tuple[str, float, int]] = []  # each with its time and a survivor
        self._method, self._args, self._port, self._errors = method, args, free_port(), ""

    def run(self) -> None:
        args, port = self._args, self._port
        with network(None, 1) as (host,), Supervisor(self._hear) as supervisor:
            env = environment() | {"OMP_NUM_THREADS": "1", "BPSCOMPRESS_SECRET": new_secret()}
            env["GLOO_SOCKET_IFNAME"] = "lo"
            self._supervisor = supervisor
            self._start = lambda tag, words: supervisor.start(tag, [*host.enter, *words], env)
            serve = (
                f"serve --host 127.0.0.1 --port {port} --workers {WORKERS} --min-workers {LEAST}"
            )
            is_ours = self._method != "torchft"
            self._start(
                "-",
                own_module("bpscompress", *serve.split()) if is_ours else calling(lighthouse, port),
            )
            kills = range(args.period, args.steps - args.gap - DILOCO_STEPS, args.period)
            kills = kills if self._method != "undisturbed" else range(0)
            for _ in range(WORKERS + len(kills)):
                self._prepare_worker()
            self._until(lambda: all(self.records))
            seats = [self._cue(number, number) for number in range(WORKERS)]
            for turn, step in enumerate(kills):
                seat, survivor = turn % WORKERS, seats[(turn + 1) % WORKERS]
                step += 37 * (turn + 1) % DILOCO_STEPS  # anywhere in a round
                self._until(partial(self._has_reached, survivor, step))
                self.events.append(("kill", time.time(), survivor))
                os.kill(self.records[seats[seat]][0]["pid"], signal.SIGKILL)
                self._until(partial(self._has_reached, survivor, step + args.gap))
                self.events.append(("join", time.time(), survivor))
                seats[seat] = self._cue(WORKERS + turn, seat)
            # Under torchft, one that is a round behind cannot finish once the others have.
            self._until(lambda: any("loss" in each[-1] for each in self.records))
            self.end = next(each[-1] for each in self.records if "loss" in each[-1])

    def seconds_lost(self, kind: str) -> list[float]:
        lost, ends = [], [*(moment for _, moment, _ in self.events[1:]), float("inf")]
        for (event, began, survivor), ended in zip(self.events, ends, strict=False):
            steps = pairwise(each for each in self.records[survivor] if "step" in each)
            own = [(a, b) for a, b in steps if began < b["time"] <= ended]
            usual = statistics.median(gaps := [b["time"] - a["time"] for a, b in own])
            redone = sum(max(a["step"] + 1 - b["step"], 0) for a, b in own)
            if event == kind:
                stalls = (gap - usual for gap in gaps if gap >= min(5 * usual, max(gaps)))
                lost.append(sum(stalls) + redone * usual)
        return lost

    def _prepare_worker(self) -> None:
        number = len(self.records)
        self.records.append([])
        command = calling(work, self._method, self._args.steps, self._port, self._cue_of(number))
        if self._method != "torchft":
            command = own_module("bpscompress", "join", f"127.0.0.1:{self._port}", "--", *command)
        self._start(str(number), command)

    def _cue_of(self, number: int) -> str:
        return f"{self._supervisor.folder}/cue{number}"

    def _cue(self, number: int, seat: int) -> int:
        (written := Path(self._supervisor.folder, "cue")).write_text(str(seat))
        written.rename(self._cue_of(number))
        return number

    def _has_reached(self, worker: int, step: int) -> bool:
        return bool(self.records[worker][-1].get("step", 0) >= step)

    def _hear(self, tag: str, is_error: bool, line: bytes) -> None:
        text = line.decode(errors="replace").removeprefix("[0] ")
        if text.startswith(REPORT) and not is_error:
            self.records[int(tag)].append(json.loads(text.removeprefix(REPORT)))
        elif "[INFO]" not in text:
            self._errors = (self._errors + f"[{tag}] {text}")[-5000:]

    def _until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            self._supervisor.pump()
            has_failed = any(each.status == 1 for each in self._supervisor.ended)
            if has_failed or time.monotonic() > deadline or self._supervisor.signals:
                sys.exit(f"{self._method} did not get that far:\n{self._errors}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("methods", nargs="+", choices=["undisturbed", "local", "torchft"])
    parser.add_argument("--steps", type=int, default=2400)
    parser.add_argument("--period", type=int, default=300, help="the steps between two kills")
    parser.add_argument("--gap", type=int, default=30, help="the steps from a kill to the join")
    args = parser.parse_args()
    for method in args.methods:
        (run := Run(method, args)).run()
        line = f"{method:12} loss {run.end['loss']:.4f}, {run.end['megabytes']:.0f} MB in all"
        for kind in ("kill", "join") if run.events else ():
            line += f"; seconds lost for each {kind}: "
            line += " ".join(f"{each:.2f}" for each in run.seconds_lost(kind))
        print(line, flush=True)


if __name__ == "__main__":
    main()
