"""Measures how much of the exchange a Gluon step hides behind its backward pass.

The two workers and the server share a loopback device that is shaped to --rate, in a network
namespace that goes when the run ends. Needs unshare and iproute2, but not root.

    python benchmarks/overlap.py
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable


def measure(batch: int) -> None:
    # Workers on separate hosts do not take each other's cores.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[int(os.environ["BYTEPS_LOCAL_RANK"]) :: 2] or cores)

    import bpscompress.mxnet as bps

    # isort: split
    import mxnet as mx

    bps.init()
    net = mx.gluon.nn.HybridSequential(prefix="")
    for layer in range(12):
        net.add(mx.gluon.nn.Dense(1024, "tanh", in_units=1024, prefix=f"dense{layer:02}_"))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    x = mx.nd.random.normal(shape=(batch, 1024))
    onebit = {"compressor": "onebit", "scaling": True, "ef": "vanilla"}
    local = mx.gluon.Trainer(net.collect_params(), "sgd")
    trainer = bps.DistributedTrainer(net.collect_params(), "sgd", compression_params=onebit)

    def step(which: mx.gluon.Trainer, between: Callable[[], None] = lambda: None) -> float:
        bps.barrier()
        start = time.perf_counter()
        with mx.autograd.record():
            loss = net(x).square()
        loss.backward()
        between()
        which.step(batch)
        mx.nd.waitall()
        return time.perf_counter() - start

    rounds = [(step(local), step(trainer, mx.nd.waitall), step(trainer)) for _ in range(15)]
    alone, after, during = (1000 * statistics.median(each) for each in zip(*rounds, strict=True))
    if bps.rank() == 0:
        print(f"no exchange {alone:.0f} ms, after the backward pass {after:.0f} ms, ", end="")
        print(f"overlapped {during:.0f} ms: {(after - during) / (after - alone):.0%} hidden")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", default="150mbit")
    parser.add_argument("--batch", type=int, default=1024)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        measure(args.batch)
        return
    shape = (
        'ip link set lo up mtu 1500 && tc qdisc add dev lo root tbf rate "$0" burst 64kb '
        'latency 50ms && exec "$@"'
    )
    job = [sys.executable, "-m", "bpscompress", "run", "-n", "2", "--", sys.executable]
    worker = [__file__, "--worker", "--batch", str(args.batch)]
    os.execvp("unshare", ["unshare", "-rn", "sh", "-c", shape, args.rate, *job, *worker])


if __name__ == "__main__":
    main()
