"""How many round trips a round costs beyond its bytes, for the same bytes in few tensors or many.

    python benchmarks/round_trips.py [--link 1gbit] [--round-trip 100] [--megabytes 2] [--loss 0.01]

Two workers and a server each have a host. The bytes' time is that on the same link with no delay.
"""

import argparse
import os
import statistics
import subprocess
import time

import numpy as np

import bpscompress as bps
from bpscompress.bench.cluster import Cluster, calling, report
from bpscompress.bench.network import network
from bpscompress.bench.units import link

WARM_UP, ROUNDS = 5, 5


def work(counts: list[int], elements: int) -> None:
    bps.init()
    for count in counts:
        times = []
        for _ in range(WARM_UP + ROUNDS):
            arrays = np.full((count, elements // count), 1.0 + bps.rank(), np.float32)
            began = time.perf_counter()
            for handle in [bps.push_pull_async(x, f"{count}/{i}") for i, x in enumerate(arrays)]:
                handle.wait()
            times.append(time.perf_counter() - began)
            assert (arrays == 1.5).all()
        if bps.rank() == 0:
            report(seconds=statistics.median(times[WARM_UP:]))
    bps.shutdown()


def measure(args: argparse.Namespace, round_trip: float, loss: float) -> list[float]:
    records: list[dict] = []
    with network(args.link, 3, round_trip, loss) as hosts:
        for host in hosts if args.send_buffer else ():
            sizes = f"4096 16384 {args.send_buffer << 20}"
            write = [*host.enter, "tee", "/proc/sys/net/ipv4/tcp_wmem"]
            subprocess.run(write, input=sizes, text=True, stdout=subprocess.DEVNULL, check=True)
        command = calling(work, args.tensors, int(args.megabytes * 250_000))
        Cluster(hosts[:2], hosts[2:]).run(command, records.append)
    return [each["seconds"] for each in records]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--link", type=link, default="1gbit")
    parser.add_argument("--round-trip", type=float, default=100, help="in ms")
    parser.add_argument("--megabytes", type=float, default=2, help="from each worker, in a round")
    parser.add_argument("--tensors", type=int, nargs="+", default=[1, 50, 500, 2000])
    parser.add_argument("--loss", type=float, default=0, help="the share of packets that is lost")
    parser.add_argument("--send-buffer", type=int, help="the hosts' limit for TCP, in MiB")
    args = parser.parse_args()
    os.environ.setdefault("BYTEPS_LOG_LEVEL", "warning")
    round_trip = args.round_trip / 1000
    near, far = measure(args, 1e-6, 0), measure(args, round_trip, args.loss)
    for count, own, delayed in zip(args.tensors, near, far, strict=True):
        print(
            f"{count:5} tensors: {1000 * own:5.0f} ms with no delay, {1000 * delayed:5.0f} ms with "
            f"it, which is {(delayed - own) / round_trip:.2f} round trips more"
        )


if __name__ == "__main__":
    main()
