"""Mends Adam's moments where a checkpoint has mixed those of several workers.

`torch.distributed.checkpoint` takes the workers' optimizers to be equal, and saves each tensor from
whichever worker it likes. One's momentum over another's second moment can make a huge step.
"""

from ._import import Optimizer
from ._sharding import local

_SLACK = 2  # for rounding, and for betas that a schedule changes


def drop_mixed_momenta(optimizer: Optimizer) -> None:
    """Zeroes each momentum that no run of gradients could have made beside its second moment."""
    for group in optimizer.param_groups:
        first, second, *_ = *map(float, group.get("betas", ())), 0.0, 0.0
        if not first**2 < second < 1:
            continue
        # By the Cauchy-Schwarz inequality.
        bound = _SLACK * (1 - first) / ((1 - second) * (1 - first**2 / second)) ** 0.5
        for state in (optimizer.state.get(param, {}) for param in group["params"]):
            if {"exp_avg", "exp_avg_sq"} <= state.keys():
                momentum, squares = local(state["exp_avg"]), local(state["exp_avg_sq"])
                are_plain = momentum.is_floating_point() and momentum.shape == squares.shape
                if are_plain and (momentum.abs() > bound * (squares.sqrt() + 1e-8)).any():
                    momentum.zero_()
