"""Times each codec on one thread, as a fraction of the speed of NumPy's `a += b`.

Run it on a quiet machine: python benchmarks/kernels.py
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import numpy as np
from rich.console import Console
from rich.table import Table

import bpscompress as bps

CASES = {
    "onebit": {"compressor": "onebit", "scaling": True},
    "top-k 1%": {"compressor": "topk", "k": 0.01},
    "top-k 0.1%": {"compressor": "topk", "k": 0.001},
    "random-k 1%": {"compressor": "randomk", "k": 0.01},
}


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=25_600_000)
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    os.environ["BPSCOMPRESS_THREADS"] = "1"

    random = np.random.default_rng(0)
    gradients = [random.standard_normal(args.size, np.float32) for _ in range(4)]
    total, out = np.ones(args.size, np.float32), np.ones(args.size, np.float32)
    table = Table("codec, with error feedback", "encode", "decode", "a += b, GB/s", "ratio")
    for label, params in CASES.items():
        compressor = bps.Compressor(args.size, ef="vanilla", **params)
        payload = compressor.compress(gradients[-1])
        # The three take turns, so that a change in the machine's speed meets them alike.
        rounds = [
            (
                seconds(np.add, total, gradients[(i + 2) % 4], total),
                seconds(compressor.compress, gradients[i % 4]),
                seconds(compressor.decompress, payload, out),
            )
            for i in range(args.rounds)
        ]
        add, encode, decode = (statistics.median(times) for times in zip(*rounds, strict=True))
        figures = add / encode, add / decode, out.nbytes / add / 1e9, out.nbytes / len(payload)
        table.add_row(label, *(f"{figure:.2f}" for figure in figures))
    Console().print(table)


if __name__ == "__main__":
    main()
