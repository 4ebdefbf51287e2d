"""Measures what an exchange costs for each element of other models, and with many workers.

Two workers and a server exchange float16 gradients, so that a billion of them fit into 20 GB. Then
one server takes ResNet-50's gradients from 2 workers and from 16.

    python benchmarks/large.py
"""

import argparse
import math
import os
import statistics
import time

import numpy as np

import bpscompress as bps
from bpscompress.bench.cluster import calling, cluster, megabytes, pid_of, report
from bpscompress.bench.presets import PRESETS
from bpscompress.bench.shapes import llama_1b, resnet50
from bpscompress.bench.steps import PushPull
from bpscompress.bench.timing import seconds

MODELS = {
    "ResNet-50": resnet50(),
    "a billion elements": llama_1b() | {"token_embedding": (13_184, 2048)},
    "10,000 tensors of 50,000": dict.fromkeys(map(str, range(10_000)), (50_000,)),
    "10,000 tensors of 2,500": dict.fromkeys(map(str, range(10_000)), (2500,)),
}
WARM_UP, STEPS = 2, 5


def work(model: str, dtype: str, codec: str) -> None:
    bps.init()
    shapes, server = MODELS[model], pid_of("server 0")
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    noise = np.random.default_rng(bps.rank()).standard_normal(1_000_003).astype(dtype)
    pool = np.resize(noise, max(sizes.values()) + WARM_UP + STEPS)
    tensors = {name: (pool.dtype, shape) for name, shape in shapes.items()}
    system, clock = PushPull(tensors, f"{PRESETS[codec]} min_bytes=4096"), ~server << 3 | 2
    times, server_times, idle = [], [], []
    for step in range(WARM_UP + STEPS):
        for name, size in sizes.items():
            system.load(name, pool[step : step + size].reshape(shapes[name]))
        bps.barrier()
        idle = idle or [megabytes(pid, "VmRSS") for pid in (os.getpid(), server)]
        began = time.clock_gettime(clock)
        times.append(seconds(system.exchange, settle=bps.barrier))
        server_times.append(time.clock_gettime(clock) - began)
    if bps.rank() == 0:
        peaks = [megabytes(pid, "VmHWM") for pid in (os.getpid(), server)]
        elements = sum(sizes.values())
        report(
            ns=1e9 * statistics.median(times[WARM_UP:]) / elements,
            server_ms=1e3 * statistics.median(server_times[WARM_UP:]) / bps.size(),
            bytes=[1e6 * (peak - own) / elements for peak, own in zip(peaks, idle, strict=True)],
        )
    bps.barrier()


def measure(workers: int, *arguments: str, shares_memory: bool = True) -> dict:
    found: dict = {}
    with cluster(None, workers, 1, shares_memory=shares_memory) as hosts:
        hosts.run(calling(work, *arguments), found.update)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codec", choices=PRESETS, default="onebit")
    codec = parser.parse_args().codec
    print(f"{'for each element':28}{'ns':>8}{'worker, B':>12}{'server, B':>12}")
    for model in MODELS:
        found = measure(2, model, "float16", codec)
        worker, server = found["bytes"]
        print(f"{model:28}{found['ns']:8.2f}{worker:12.2f}{server:12.2f}", flush=True)
    print(f"\n{'server, ms for each worker':28}{'2':>8}{'16':>12}")
    for way, shares in (("through shared memory", True), ("through TCP", False)):
        runs = (measure(n, "ResNet-50", "float32", codec, shares_memory=shares) for n in (2, 16))
        few, many = (each["server_ms"] for each in runs)
        print(f"{way:28}{few:8.1f}{many:12.1f}", flush=True)


if __name__ == "__main__":
    main()
