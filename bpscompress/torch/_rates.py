"""Lowers an optimizer's learning rates for the time of one step, where no scheduler looks."""

from typing import Any

from ._import import Optimizer


def has_rates(optimizer: Optimizer) -> bool:
    return all(group.get("lr") is not None for group in optimizer.param_groups)


class ScaledRates:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._changed: list[tuple[dict[str, Any], object, object]] = []

    def scale(self, factor: float) -> None:
        self.restore()  # in case the last step raised
        for group in self._optimizer.param_groups if factor != 1 else ():
            rate, group["lr"] = group["lr"], group["lr"] * factor
            self._changed.append((group, rate, group["lr"]))

    def restore(self, *_: object) -> None:
        """A rate that something else has set meanwhile stays."""
        while self._changed:
            group, rate, scaled = self._changed.pop()
            if group["lr"] is scaled:
                group["lr"] = rate
