"""Measures how much of the exchange a PyTorch step hides behind its backward pass.

Two workers and a server run on hosts of their own. A first job times the backward pass, and the
links are then shaped so that the exchange takes about as long.

    python benchmarks/overlap.py [--keras]
"""

import argparse
import copy
import os
from collections.abc import Callable

from bpscompress.bench.cluster import calling, cluster, report
from bpscompress.bench.presets import PRESETS, as_params
from bpscompress.bench.timing import medians, seconds

LAYERS, WIDTH, WORKERS = 12, 1024, 2


def take_own_cores() -> None:
    """Workers on separate hosts do not take each other's."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[int(os.environ["DMLC_WORKER_ID"]) :: WORKERS] or cores)


def work(batch: int, steps: int) -> None:
    take_own_cores()

    import torch

    import bpscompress as core
    import bpscompress.torch as bps

    bps.init()
    layers = [(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()) for _ in range(LAYERS)]
    plain = torch.nn.Sequential(*(module for layer in layers for module in layer))
    hooked, x = copy.deepcopy(plain), torch.randn(batch, WIDTH)
    local = torch.optim.SGD(plain.parameters(), 0.01)
    distributed = bps.DistributedOptimizer(
        torch.optim.SGD(hooked.parameters(), 0.01), compression_params=PRESETS["onebit"]
    )
    weights = {f"afterwards/{name}": weight for name, weight in plain.named_parameters()}
    for name in weights:
        core.declare(name, **as_params(PRESETS["onebit"]))

    def exchange() -> None:
        for handle in [core.push_pull_async(w.grad.numpy(), name) for name, w in weights.items()]:
            handle.wait()

    def milliseconds(net: torch.nn.Module, *after_backward: Callable[[], object]) -> float:
        """From the end of the forward pass, on the slower worker."""
        local.zero_grad()
        distributed.zero_grad()
        loss = net(x).square().mean()
        bps.barrier()
        own = seconds(lambda: [action() for action in (loss.backward, *after_backward)])
        return 1000 * max(bps.allgather_object(own))

    ways = {
        "backward": [plain],
        "alone": [plain, local.step],
        "after": [plain, exchange, local.step],
        "during": [hooked, distributed.step],
    }
    rounds = [{name: milliseconds(*way) for name, way in ways.items()} for _ in range(steps)]
    if bps.rank() == 0:
        report(**medians(rounds))


def work_in_keras(batch: int, steps: int) -> None:
    take_own_cores()
    os.environ["KERAS_BACKEND"] = "torch"

    import keras

    import bpscompress.keras as bps

    bps.init()
    x, models = keras.random.normal((batch, WIDTH)), {}
    for way in ("alone", "after", "during"):
        layers = (keras.layers.Dense(WIDTH, "tanh") for _ in range(LAYERS))
        models[way], optimizer = keras.Sequential([keras.Input((WIDTH,)), *layers]), "sgd"
        if way != "alone":
            optimizer = bps.DistributedOptimizer("sgd", compression_params=PRESETS["onebit"])
        models[way].compile(optimizer, "mse")
    # A `scale_loss` that Keras's own step does not call directly gives no head start.
    usual = models["after"].optimizer.scale_loss
    models["after"].optimizer.scale_loss = lambda loss: usual(loss)

    def milliseconds(model: keras.Model) -> float:
        bps.barrier()
        return 1000 * max(bps.allgather_object(seconds(lambda: model.train_on_batch(x, x))))

    rounds = [{way: milliseconds(each) for way, each in models.items()} for _ in range(steps + 2)]
    if bps.rank() == 0:
        report(**medians(rounds[2:]))


def measure(
    work: Callable[[int, int], None], link: float | None, batch: int, steps: int
) -> dict[str, float]:
    times: dict[str, float] = {}
    with cluster(link, WORKERS, 1) as hosts:
        hosts.run(calling(work, batch, steps), times.update)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=21)
    parser.add_argument("--keras", action="store_true", help="time Keras's step on PyTorch")
    args = parser.parse_args()
    bits = WORKERS * LAYERS * WIDTH * (WIDTH + 32)  # what the server's link carries
    backward = measure(work, None, args.batch, min(args.steps, 5))["backward"]
    link = 1.2 * bits / (backward / 1000)
    ms = measure(work_in_keras if args.keras else work, link, args.batch, args.steps)
    exchange, hidden = ms["after"] - ms["alone"], ms["after"] - ms["during"]
    print(
        f"{link / 1e6:.0f} Mbit/s: backward pass {ms.get('backward', backward):.0f} ms, exchange "
        f"{exchange:.0f} ms, of which {hidden:.0f} ms ({hidden / exchange:.0%}) are hidden"
    )


if __name__ == "__main__":
    main()
