"""The bytes on a host's link, and the time of a step, with one worker on each of two hosts and with
several. The model has ResNet-50's shapes, and its passes do no computation.

    python benchmarks/hosts.py [--link 1gbit] [--per-host 2] [--steps 8] [WAY ...]

A way is "local" for local steps, or a codec's settings for the gradients of SGD.
"""

import argparse
import os
import statistics
import time
from contextlib import nullcontext
from itertools import pairwise

from bpscompress.bench.cluster import Process, calling, cluster, report, supervise
from bpscompress.bench.shapes import read_model
from bpscompress.bench.steps import Meter
from bpscompress.bench.units import link
from bpscompress.runtime.hosting import own_module
from bpscompress.settings.secret import new_secret

WARM_UP = 2


def work(way: str, steps: int, interface: str) -> None:
    import torch

    import bpscompress.torch as bps

    bps.init()
    shapes = [shape for _, shape in read_model("resnet50").values()]
    model = torch.nn.ParameterList(torch.zeros(shape) for shape in shapes)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if way != "local":
        optimizer = bps.DistributedOptimizer(optimizer, compression_params=way)
    torch.manual_seed(bps.rank())
    gradients, meter = [torch.randn(shape) for shape in shapes], Meter(interface)
    with bps.LocalSteps(model, optimizer) if way == "local" else nullcontext():
        marks = []
        for _ in range(WARM_UP + steps):
            optimizer.zero_grad()
            torch.autograd.backward([*model], gradients)
            optimizer.step()
            marks.append((time.perf_counter(), meter.read()))
    times, sent = zip(*marks[WARM_UP - 1 :], strict=True)
    if bps.rank() == 0:
        seconds = statistics.median(b - a for a, b in pairwise(times))
        report(seconds=seconds, sent=(sent[-1] - sent[0]) / steps)
    bps.shutdown()


def measure(args: argparse.Namespace, way: str, backend: str, count: int, sums: bool) -> dict:
    records: list[dict] = []
    with cluster(args.link, 2, int(backend == "server")) as hosts:
        command = calling(work, way, args.steps, hosts.workers[0].interface)
        shared, processes = {"BPSCOMPRESS_HOST_SUM": str(sums)}, []
        if backend == "server":
            roles = {role: own_module("bpscompress", role) for role in ("scheduler", "server")}
            shared |= {"BYTEPS_LOCAL_SIZE": str(count), "BPSCOMPRESS_SECRET": new_secret()}
            *processes, first, second = hosts.with_roles(roles | {"worker": command}, shared)
            for rank in range(2 * count):
                _, host, _, env = (first, second)[rank // count]
                own = {**env, "BYTEPS_LOCAL_RANK": str(rank % count)}
                processes.append(Process(f"worker {rank}", host, command, own))
        else:
            processes = hosts.as_ranks(command, shared, count)
        supervise(processes, records.append)
    return records[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("ways", nargs="*", default=["int4", "topk k=1%", "local"])
    parser.add_argument("--link", type=link, default="1gbit")
    parser.add_argument("--per-host", type=int, default=2)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--backend", choices=["server", "torch"], action="append")
    args = parser.parse_args()
    os.environ.setdefault("BYTEPS_LOG_LEVEL", "warning")
    for backend in args.backend or ["server", "torch"]:
        for way in args.ways:
            cases = {"one": (1, True), "summed": (args.per_host, True)}
            cases["apart"] = args.per_host, False
            found = {name: measure(args, way, backend, *case) for name, case in cases.items()}
            parts = (
                f"{name} {x['sent'] / 1e6:.2f} MB ({x['sent'] / found['one']['sent']:.2f}) "
                f"in {1000 * x['seconds']:.0f} ms"
                for name, x in found.items()
            )
            print(f"{backend}, {way}: {'; '.join(parts)}", flush=True)


if __name__ == "__main__":
    main()
