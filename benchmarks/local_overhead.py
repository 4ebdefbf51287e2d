"""What local steps add to a step of AdamW on GPT-2's shapes, apart from waiting for a result.

    python benchmarks/local_overhead.py [DEVICE]

The worker is alone, so it is its own server. It pauses between steps, as if it were computing.
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch

import bpscompress.torch as bps
from bpscompress.bench.shapes import read_model

STEPS, PAUSE = 7, 0.5


def milliseconds(optimizer: torch.optim.Optimizer, waited: Callable[[], float]) -> float:
    seconds, first = [], optimizer.param_groups[0]["params"][0]
    for _ in range(STEPS):
        for param in optimizer.param_groups[0]["params"]:
            param.grad = torch.randn_like(param)
        time.sleep(PAUSE)
        began = time.perf_counter() - waited()
        optimizer.step()
        first.flatten()[0].item()  # waits for the device
        seconds.append(time.perf_counter() - waited() - began)
    return 1000 * statistics.median(seconds[2:])


def main() -> None:
    device = torch.device(sys.argv[1] if len(sys.argv) > 1 else "cpu")
    shapes = (shape for _, shape in read_model("transformer").values())
    model = torch.nn.ParameterList(torch.randn(shape, device=device) for shape in shapes)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    print(f"AdamW alone: {(alone := milliseconds(optimizer, lambda: 0)):.1f} ms")
    for offload in (True,) if device.type == "cpu" else (False, True):
        with bps.LocalSteps(model, optimizer, offload=offload) as sync:
            both = milliseconds(optimizer, lambda: sync.waited)
        place = "host" if offload else "GPU"
        print(f"with local steps on the {place}: {both:.1f} ms, {both / alone:.1f} times")


if __name__ == "__main__":
    main()
