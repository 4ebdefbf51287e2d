"""Which way an adapter trains: the one that its arguments name, or what suits the optimizer."""

import re
from collections.abc import Sequence
from typing import Literal

from .._errors import ConfigError
from ..algorithms import Recipe, UpdateRule
from ..compression.parse import Params
from ..frontend.local import settings_for_changes
from ..frontend.options import spec_for
from ..torch._import import Optimizer
from ..torch._step_hooks import ExchangingOptimizer

Every = int | Literal["auto"] | None

_SUITS_ANY = "int4"
_STEPS_IN_BACKWARD = re.compile("Lomo|LayerWiseDummy")
# These write weights of their own keeping, which would undo the other workers' changes.
_KEEPS_WEIGHTS = re.compile("ScheduleFree|ZeroRedundancy")


class Method:
    """Checks the arguments at once, though the optimizer may not exist yet."""

    def __init__(self, compression_params: Params, every: Every) -> None:
        self.compression_params, self.every = compression_params, (recipe := Recipe(every)).every
        if recipe.seconds:
            raise ConfigError(
                f"every={every!r} lets workers take different numbers of steps, which this "
                'framework does not. Give a number of steps, or "auto"'
            )
        if every is not None:
            settings_for_changes(compression_params)
        else:  # any momentum will do, since only the settings are on trial
            spec_for("compression_params", compression_params, None, UpdateRule("SGD", 0.9))

    def __str__(self) -> str:
        if self.every is None:
            return f"compression_params={self.compression_params!r}, on every step's gradients"
        return f"local steps, with every={self.every!r}"

    @property
    def is_open(self) -> bool:
        return self.compression_params is None and self.every is None

    def for_optimizers(self, optimizers: Sequence[Optimizer]) -> "Method":
        """Itself, unless it is open. docs/choosing.md gives the reasons for the choice."""
        if not optimizers:
            raise ConfigError("there is no optimizer, so there is nothing to exchange")
        for each in optimizers:
            self._check(each)
        if not self.is_open:
            return self
        if all(map(_suits_local_steps, optimizers)):
            return Method(None, 1)
        return Method(_SUITS_ANY, None)

    def _check(self, optimizer: Optimizer) -> None:
        name = type(optimizer).__name__
        if isinstance(optimizer, ExchangingOptimizer):
            raise ConfigError(
                "a DistributedOptimizer exchanges by itself; give the adapter a plain optimizer"
            )
        if _STEPS_IN_BACKWARD.search(name):
            raise ConfigError(
                f"{name} is not supported, because it updates the weights in the backward pass"
            )
        if self.every is not None and _KEEPS_WEIGHTS.search(name):
            raise ConfigError(
                f"{name} would undo the other workers' changes, so it cannot take local steps. "
                "Leave every= out"
            )


def _suits_local_steps(optimizer: Optimizer) -> bool:
    kind = type(optimizer)
    return UpdateRule.of_class(kind).is_adaptive and not _KEEPS_WEIGHTS.search(kind.__name__)
