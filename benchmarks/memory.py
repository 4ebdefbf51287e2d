"""Measures the peak memory of a worker and of the server, beside what each is allowed.

A worker may take its residual and momenta, and a quarter of the gradients' size. A server may take
its residual, and one payload for each worker and partition. Both count from the moment when the job
has started and the gradients exist.

    python benchmarks/memory.py
"""

import argparse
import os
from pathlib import Path

import numpy as np

import bpscompress as bps
from bpscompress.bench.cluster import calling, cluster, megabytes, pid_of, report
from bpscompress.bench.presets import PRESETS
from bpscompress.bench.steps import Gradients, PushPull
from bpscompress.compression.parse import parse_spec

MOMENTUM = " momentum=nesterov mu=0.9"
CASES = [PRESETS["onebit"] + MOMENTUM, PRESETS["topk-1%"], PRESETS["quantize-4"], "none"]
WORKERS, SMALL = 2, 65536


def work(settings: str, steps: int) -> None:
    gradients = Gradients("resnet50")
    system = PushPull(gradients.tensors, settings)
    for name in gradients.tensors:
        system.load(name, gradients.of(name, bps.rank(), 0))
    bps.barrier()
    pids = {"worker": os.getpid(), "server": pid_of("server 0")}
    for pid in pids.values():
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # forgets the peak so far
    idle = {role: megabytes(pid, "VmRSS") for role, pid in pids.items()}
    history = {role: [] for role in pids}
    bps.barrier()
    for step in range(steps):
        for name in gradients.tensors:
            system.load(name, gradients.of(name, bps.rank(), step))
        system.exchange()
        for role, pid in pids.items():
            history[role].append(megabytes(pid, "VmRSS") - idle[role])
    if bps.rank() == 0:
        sizes = np.array([4 * np.prod(shape) for _, shape in gradients.tensors.values()]) / 1e6
        residual = sizes[sizes >= SMALL / 1e6].sum() * parse_spec("", settings).ef
        allowed = {
            "worker": residual + sizes.sum() * (0.25 + ("momentum" in settings)),
            "server": residual + WORKERS * system.sent_bytes() / steps / 1e6,
        }
        tenth = max(steps // 10, 1)
        for role, pid in pids.items():
            early, late = history[role][tenth : 2 * tenth], history[role][-tenth:]
            peak = megabytes(pid, "VmHWM") - idle[role]
            report(role=role, figures=[peak, allowed[role], np.median(early), np.median(late)])
    bps.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--codec", action="append", help="settings; may be repeated")
    args = parser.parse_args()
    print(f"{'MB':8}{'peak':>9}{'allowed':>9}{'early':>9}{'late':>9}")

    def show(record: dict) -> None:
        print(f"{record['role']:8}" + "".join(f"{each:9.1f}" for each in record["figures"]))

    with cluster(None, WORKERS, 1) as hosts:
        for settings in args.codec or CASES:
            print(settings, flush=True)
            hosts.run(calling(work, settings, args.steps), show)


if __name__ == "__main__":
    main()
