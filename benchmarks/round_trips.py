"""How many round trips a round costs beyond its bytes, for the same bytes in few tensors or many.

    python benchmarks/round_trips.py [--link 1gbit] [--round-trip 100] [--megabytes 2] [--loss 0.01]

Two workers and a server each have a host, and `--backend torch` does without the server.
The bytes' time is that on the same link with no delay.
The first line is for a plain TCP connection from each worker, whose bytes the server sends back.
"""

import argparse
import os
import socket
import statistics
import subprocess
import time
from itertools import product
from threading import Thread

import numpy as np

import bpscompress as bps
from bpscompress.bench.cluster import Cluster, Process, calling, report, supervise
from bpscompress.bench.network import network
from bpscompress.bench.units import link

WARM_UP, ROUNDS, ECHO_PORT = 5, 5, 7000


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


def echo() -> None:
    def serve(connection: socket.socket) -> None:
        connection.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
        while data := connection.recv(1 << 20):
            connection.sendall(data)

    with socket.create_server(("", ECHO_PORT)) as listener:
        for _ in range(2):
            Thread(target=serve, args=listener.accept()[:1]).start()


def send_plainly(address: str, size: int) -> None:
    time.sleep(1)  # for the server to listen
    with socket.create_connection((address, ECHO_PORT)) as connection:
        connection.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
        times = []
        for _ in range(WARM_UP + ROUNDS):
            began = time.perf_counter()
            Thread(target=connection.sendall, args=[bytes(size)]).start()
            connection.recv(size, socket.MSG_WAITALL)
            times.append(time.perf_counter() - began)
    report(seconds=statistics.median(times[WARM_UP:]))


def measure(args: argparse.Namespace, round_trip: float, loss: float) -> list[float]:
    records: list[dict] = []
    with network(args.link, 3, round_trip, loss) as hosts:
        for host, setting in product(hosts, args.tcp):
            name, _, value = setting.partition("=")
            write = [*host.enter, "tee", f"/proc/sys/net/ipv4/tcp_{name}"]
            subprocess.run(write, input=value, text=True, stdout=subprocess.DEVNULL, check=True)
        plainly = calling(send_plainly, hosts[2].address, int(args.megabytes * 1e6))
        roles = zip(
            ["worker 0", "worker 1", "echo"], hosts, [plainly, plainly, calling(echo)], strict=True
        )
        supervise([Process(*role, {}) for role in roles], records.append)
        del records[0]  # the faster of the two
        command = calling(work, args.tensors, int(args.megabytes * 250_000))
        cluster = Cluster(hosts[:2], hosts[2:])
        if args.backend == "torch":
            supervise(cluster.as_ranks(command, {}), records.append)
        else:
            cluster.run(command, records.append)
    return [each["seconds"] for each in records]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--link", type=link, default="1gbit")
    parser.add_argument("--round-trip", type=float, default=100, help="in ms")
    parser.add_argument("--megabytes", type=float, default=2, help="from each worker, in a round")
    parser.add_argument("--tensors", type=int, nargs="+", default=[1, 50, 500, 2000])
    parser.add_argument("--backend", choices=["server", "torch"], default="server")
    parser.add_argument("--loss", type=float, default=0, help="the share of packets that is lost")
    parser.add_argument(
        "--tcp", nargs="+", default=[], help="for all hosts, as congestion_control=reno"
    )
    args = parser.parse_args()
    os.environ.setdefault("BYTEPS_LOG_LEVEL", "warning")
    round_trip = args.round_trip / 1000
    near, far = measure(args, 1e-6, 0), measure(args, round_trip, args.loss)
    labels = ["plain TCP", *(f"{count} tensors" for count in args.tensors)]
    for label, own, delayed in zip(labels, near, far, strict=True):
        print(
            f"{label:>12}: {1000 * own:5.0f} ms with no delay, {1000 * delayed:5.0f} ms with "
            f"it, which is {(delayed - own) / round_trip:.2f} round trips more"
        )


if __name__ == "__main__":
    main()
