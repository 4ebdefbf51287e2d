"""Trains one task in several ways, on equal tokens, and compares held-out loss, bytes and time.

    python benchmarks/training/run.py ddp local "local(every=5)"
    python benchmarks/training/run.py ddp local --link 100mbit --seeds 1 --plot loss.png

Each worker is a process on a host of its own. Without --link they share one loopback, and the bytes
are a worker's share of what crosses it.
"""

import argparse
import json
import os
import statistics
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bpscompress.bench import plots
from bpscompress.bench.cluster import Process, calling, cluster, report, supervise
from bpscompress.bench.steps import Meter
from bpscompress.bench.units import link, link_text
from bpscompress.settings import JOB_FOLDER

if TYPE_CHECKING:
    from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).parent))  # for the workers, which do not start from here

Record = dict[str, Any]
TITLES = {
    "local": "bpscompress's local steps",
    "ddp": "DDP",
    "alone": "one worker alone",
    "ddp(passes=100)": "DDP, accumulating 100 batches",
    "powersgd(rank=1)": "DDP with PowerSGD, rank 1",
    "torchft(every=100)": "torchft's DiLoCo, every 100 steps",
}


def work(args: argparse.Namespace, text: str, seed: int, rank: int, interface: str) -> None:
    import torch
    import torch.distributed as dist
    from methods import METHODS, parse
    from tasks import TASKS, schedule

    import bpscompress.torch as bps

    torch.set_flush_denormal(True)
    task, (name, options) = TASKS[args.task], parse(text)
    size, batch = 1 if name == "alone" else args.workers, args.batch or task.batch
    if not (has_servers := name == "local" and args.servers):
        store = dist.FileStore(f"{os.environ[JOB_FOLDER]}/store", size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    else:
        bps.init()
        rank = bps.rank()
    torch.manual_seed(seed)
    everything = task.rows().to(args.device)
    held_out, rows = everything[: task.held_out], everything[task.held_out :]
    total = args.steps or task.steps
    epochs = -(-total * args.workers * batch // len(rows))
    order = torch.cat([torch.randperm(len(rows)) for _ in range(epochs)])
    batches = order[: total * args.workers * batch].view(total, args.workers, batch)[:, rank]
    net = task.model().to(args.device)
    optimizers = task.optimizers(net, args.lr or task.lr)
    barrier = bps.barrier if has_servers else dist.barrier

    def held_out_loss() -> float:
        with torch.no_grad():
            losses = [net(part).item() * len(part) for part in held_out.split(16 * task.batch)]
        return sum(losses) / len(held_out)

    barrier()
    meter, seconds, in_passes = Meter(interface), 0.0, 0.0
    sent_before, began = meter.read(), time.perf_counter()
    with METHODS[name](net, optimizers, **options) as training:
        steps = total // training.passes
        rates = partial(schedule, steps=steps)
        schedulers = [torch.optim.lr_scheduler.LambdaLR(each, rates) for each in optimizers]
        for step, passes in enumerate(batches[: steps * training.passes].split(training.passes), 1):
            step_began = time.perf_counter()
            for number, indices in enumerate(passes, 1):
                with training.model.no_sync() if number < len(passes) else nullcontext():
                    (training.model(rows[indices]) / len(passes)).backward()
            in_passes += time.perf_counter() - step_began
            torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
            if step < steps and step * args.points // steps > (step - 1) * args.points // steps:
                seconds += time.perf_counter() - began
                if rank == 0:
                    with training.agreed():
                        report(seconds=seconds, loss=held_out_loss())
                barrier()
                began = time.perf_counter()
        waited = training.waited()
    seconds += time.perf_counter() - began
    if rank == 0:
        trained = [p for p in net.parameters() if p.requires_grad]
        stats = bps.stats() if name in ("local", "hook") else None
        report(
            seconds=seconds,
            waited=waited,
            in_passes=in_passes,
            on_interface=(meter.read() - sent_before) / (size if interface == "lo" else 1),
            counted=stats and (stats.sent_bytes + stats.received_bytes) / 2,
            gradient_bytes=4 * sum(p.numel() for p in trained) * total,
            loss=held_out_loss(),
            some_weights=torch.cat([p.detach().flatten()[:4] for p in trained]).tolist(),
        )
    barrier()
    bps.shutdown()
    os._exit(0)  # Gloo's threads may still hold a hook's objects, and abort if Python ends first


def measure(args: argparse.Namespace, method: str, seed: int) -> list[Record]:
    """The points of one run. The last also has its bytes."""
    points: list[Record] = []
    os.environ["BPSCOMPRESS_SHARED_MEMORY"] = "0"  # or the bytes would miss the interface
    servers = args.servers * method.startswith("local")
    workers = 1 if method == "alone" else args.workers
    with cluster(args.link, workers, servers, round_trip=args.round_trip / 1000) as hosts:
        call = partial(calling, work, args, method, seed)
        if servers:
            hosts.run(call(0, hosts.workers[0].interface), points.append)
            return points
        processes = []
        for rank, host in enumerate(hosts.workers):
            env = {"GLOO_SOCKET_IFNAME": host.interface, "BENCH_ADDRESS": host.address}
            machine, local_rank = divmod(rank, args.per_host)
            env |= {"GROUP_RANK": str(machine), "GROUP_WORLD_SIZE": str(workers // args.per_host)}
            env |= {"LOCAL_RANK": str(local_rank), "LOCAL_WORLD_SIZE": str(args.per_host)}
            processes.append(Process(f"worker {rank}", host, call(rank, host.interface), env))
        supervise(processes, points.append)
    return points


def describe(method: str, runs: list[list[Record]], first_loss: float) -> str:
    ends = [points[-1] for points in runs]
    loss, last = statistics.mean(each["loss"] for each in ends), ends[-1]
    line = f"{method:40} loss {' '.join(format(x['loss'], '.4f') for x in ends)}"
    line += f" ({loss / first_loss - 1:+.1%}), {last['seconds']:.0f} s"
    line += f", {last['on_interface'] / 1e6:,.1f} MB sent"
    if last["counted"]:
        line += f", {last['gradient_bytes'] / last['counted']:.0f} times fewer by stats()"
    if last["waited"] is not None:
        line += f", {last['waited']:.1f} s of waiting"
        line += f", {last['in_passes'] / last['seconds']:.0%} in forward and backward passes"
    return line


def draw(title: str, runs: dict[str, list[list[Record]]], figure: "Figure") -> None:
    figure.set_size_inches(7.5, 4.2)
    axes = figure.subplots()
    for method, (points, *_) in runs.items():
        times, losses = ([each[key] for each in points] for key in ("seconds", "loss"))
        axes.plot(
            times,
            losses,
            ".-",
            label=TITLES.get(method, method),
            linewidth=2.5 if "local" in method else 1.2,
        )
    axes.set(title=title, xlabel="seconds", ylabel="held-out loss", xlim=(0, None))
    axes.grid()
    axes.legend()


def main() -> None:
    from methods import parse
    from tasks import TASKS

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("methods", nargs="+", help="the others are compared with the first")
    parser.add_argument("--task", choices=TASKS, default="english")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--servers", type=int, default=0, help="for local steps")
    parser.add_argument("--per-host", type=int, default=1, help="how many sum first, on loopback")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--steps", type=int, help="in place of the task's")
    parser.add_argument("--batch", type=int, help="in place of the task's")
    parser.add_argument("--lr", type=float, help="in place of the task's")
    parser.add_argument("--device", default="cpu", help="such as cuda, which the workers share")
    parser.add_argument("--link", type=link, help="such as 100mbit")
    parser.add_argument("--round-trip", type=float, default=0, help="in ms, with --link")
    parser.add_argument("--points", type=int, default=1, help="how often to find the loss")
    parser.add_argument("--plot")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    for method in args.methods:
        try:
            parse(method)
        except (SyntaxError, ValueError) as error:
            parser.error(str(error))
    if args.round_trip and not args.link:
        parser.error("--round-trip needs --link")
    if args.per_host != 1 and (args.link or args.servers or args.workers % args.per_host):
        parser.error("--per-host must divide --workers, and goes with neither --link nor --servers")
    os.environ.setdefault("BPSCOMPRESS_TIMEOUT", "7200")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # or a worker that is alone would take more

    runs: dict[str, list[list[Record]]] = {}
    for method in args.methods:
        runs[method] = [measure(args, method, seed) for seed in range(args.seeds)]
        first = statistics.mean(points[-1]["loss"] for points in runs[args.methods[0]])
        print(describe(method, runs[method], first), flush=True)
        if args.json:
            args.json.write_text(json.dumps(runs))
    if args.plot:
        speed = link_text(args.link)
        title = f"{TASKS[args.task].title}, with {args.workers} workers on {speed}"
        plots.save(partial(draw, title, runs), args.plot)


if __name__ == "__main__":
    main()
