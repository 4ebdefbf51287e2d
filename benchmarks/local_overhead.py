"""What local steps add to a step of AdamW on GPT-2's shapes, apart from waiting for a result.

    python benchmarks/local_overhead.py [DEVICE]

The worker is alone, so it is its own server. It pauses between steps, as if it were computing.
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch

import bpscompress.torch as bps
from bpscompress.algorithms.local.fragment import Fragment
from bpscompress.bench.shapes import read_model
from bpscompress.bench.timing import seconds

STEPS, PAUSE = 7, 0.5


def milliseconds(optimizer: torch.optim.Optimizer, waited: Callable[[], float]) -> float:
    times, first = [], optimizer.param_groups[0]["params"][0]
    for _ in range(STEPS):
        for param in optimizer.param_groups[0]["params"]:
            param.grad = torch.randn_like(param)
        time.sleep(PAUSE)
        began = time.perf_counter() - waited()
        optimizer.step()
        first.flatten()[0].item()  # waits for the device
        times.append(time.perf_counter() - waited() - began)
    return 1000 * statistics.median(times[2:])


def seconds_to_add(size: int) -> float:
    """For each element."""
    a, b = np.ones(size, np.float32), np.ones(size, np.float32)
    return statistics.median(seconds(lambda: np.add(a, b, out=a)) for _ in range(5)) / size


@contextmanager
def encodings() -> Iterator[list[float]]:
    """The seconds for each weight, in each call that makes a fragment's payloads."""
    each, encode = [], Fragment.encode

    def timed(fragment: Fragment) -> object:
        began, payloads = time.perf_counter(), encode(fragment)
        each.append((time.perf_counter() - began) / len(fragment.agreed))
        return payloads

    with mock.patch.object(Fragment, "encode", timed):
        yield each


def main() -> None:
    device = torch.device(sys.argv[1] if len(sys.argv) > 1 else "cpu")
    shapes = (shape for _, shape in read_model("transformer").values())
    model = torch.nn.ParameterList(torch.randn(shape, device=device) for shape in shapes)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    print(f"AdamW alone: {(alone := milliseconds(optimizer, lambda: 0)):.1f} ms")
    add = seconds_to_add(sum(param.numel() for param in model))
    for offload in (True,) if device.type == "cpu" else (False, True):
        with bps.LocalSteps(model, optimizer, offload=offload) as sync, encodings() as each:
            both = milliseconds(optimizer, lambda: sync.waited)
        place = "host" if offload else "GPU"
        print(f"with local steps on the {place}: {both:.1f} ms, {both / alone:.1f} times")
        if device.type == "cpu":
            print(f"from weights to payload: {add / statistics.median(each):.2f} of a += b")


if __name__ == "__main__":
    main()
