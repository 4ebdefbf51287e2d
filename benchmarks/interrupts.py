"""Signals the launcher of a job at a random moment, and counts the runs that save and end well.

A run counts if both workers save, load what they saved and leave, and every worker and the server
are at the same round of each name. It exits with 1 if any run does not.

    python benchmarks/interrupts.py
"""

import argparse
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import bpscompress as bps

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from interrupting import read_checkpoint

WAYS = {"except": signal.SIGINT, "handler": signal.SIGTERM}
LOOPS = ("push_pull", "save_state")


def work(way: str, loop: str, folder: str) -> None:
    def save(*_: object) -> None:
        bps.save_state(folder)
        bps.load_state(folder)
        if way == "handler":
            sys.exit()

    signal.signal(WAYS[way], save if way == "handler" else signal.default_int_handler)
    bps.init()
    arrays = {name: np.empty(50_000, np.float32) for name in "abc"}
    for name in arrays:
        bps.declare(name, compressor="topk", k=0.01, ef="vanilla")
    try:
        for step in itertools.count():
            for name, array in arrays.items():
                bps.push_pull(np.random.default_rng().random(dtype="f4", out=array), name)
            if loop == "save_state":
                bps.save_state(f"{folder}/routine")
            if step == 1:
                print("running", flush=True)
    except KeyboardInterrupt:
        save()
    except SystemExit:
        pass
    bps.shutdown()
    print("ended well", flush=True)


def succeeds(way: str, loop: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        worker = [sys.executable, __file__, "--worker", way, loop, folder]
        with subprocess.Popen(
            [sys.executable, "-m", "bpscompress", "run", "-n", "2", "--", *worker],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | {"BPSCOMPRESS_TIMEOUT": "5"},
        ) as launcher:
            next(line for line in launcher.stdout if "running" in line)
            time.sleep(random.uniform(0.02, 0.1))
            launcher.send_signal(WAYS[way])
            output = launcher.stdout.read()
        if output.count("ended well") < 2:
            return False
        saved = read_checkpoint(folder).values()
        return len(saved) == 3 and all(len({r["round"] for r in each}) == 1 for each in saved)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=25, help="of each kind")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        work(*args.worker)
        return
    failures = 0
    for way, loop in itertools.product(WAYS, LOOPS):
        good = sum(succeeds(way, loop) for _ in range(args.runs))
        failures += args.runs - good
        print(f"{WAYS[way].name}, {way}, in a loop of {loop}: {good} of {args.runs}", flush=True)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
