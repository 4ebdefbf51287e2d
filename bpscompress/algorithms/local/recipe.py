"""The settings of local steps: what the user typed, and the defaults for the rest."""

import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Literal, NamedTuple

from ..._errors import ConfigError, suggest
from ...compression.spec import Spec
from ..update_rule import UpdateRule

# One block for a whole partition lets the tensors that move most take most of the bytes.
CODEC = "chunked k=4.25% block=1048576 gain=1.3"
AUTO: Literal["auto"] = "auto"

_TIME = re.compile(r"((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?)\s*([a-z]+)")
_UNITS = {
    **dict.fromkeys(("ms",), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hour", "hours"), 3600.0),
}
_MOST_FRAGMENTS, _FRAGMENT_SIZE = 8, 1_000_000  # smaller ones would choose less well what to send
_MEMORY_STEPS, _MEMORY_ROUNDS, _BOOST = 200, 5, 1.5
_SLOWING, _SLOWEST = (
    0.3,
    0.6,
)  # the optimizer's rate falls with that power of `every`, to that share
# A worker that takes many steps may have gone all the way already, and a gain of 2 would diverge.
_MOST_GAIN = 1.35


class Outer(NamedTuple):
    """The outer optimizer. With `change` the workers' average change, a round does this:

        velocity = momentum * velocity + change
        agreed += lr * (change + share * velocity)

    A `share` that equals the momentum is Nesterov's method.
    """

    lr: float = 1.0
    momentum: float = 0.0
    share: float = 0.0


@dataclass(frozen=True)
class Recipe:
    """None stands for a default. `bpscompress.torch.LocalSteps` describes each setting."""

    every: int | str | None = None  # or "auto", or a time
    outer_lr: float | None = None
    outer_momentum: float | None = None
    delay: int | None = None
    fragments: int | None = None
    mix: float | None = None
    residual_decay: float | None = None

    @classmethod
    def of(cls, every: object, options: Mapping[str, object]) -> "Recipe":
        known = [each.name for each in fields(cls) if each.name != "every"]
        for key in options.keys() - known:
            raise ConfigError(f"local steps have no setting {key!r}; {suggest(str(key), known)}")
        return cls(every, **options)  # type: ignore[arg-type]  # each is checked below

    def __post_init__(self) -> None:
        if isinstance(self.every, str) and self.every.strip().lower() == AUTO:
            object.__setattr__(self, "every", AUTO)
        elif isinstance(self.every, str) and (seconds := _seconds_in(self.every)):
            object.__setattr__(self, "every", f"{seconds:.12g}s")
        else:
            self._read_count("every", 1, ', "auto", or a time such as "30s"')
        self._read_count("delay", 0)
        self._read_count("fragments", 1)
        self._read_number("outer_lr", "above 0", math.ulp(0), math.inf)
        self._read_number("outer_momentum", "from 0 to below 1", 0, 1)
        self._read_number("mix", "from 0 to 1", 0, math.nextafter(1, 2))
        self._read_number("residual_decay", "from 0 to 1", 0, math.nextafter(1, 2))
        if isinstance(self.every, str) and self.delay is not None:
            raise ConfigError(f'every="{self.every}" chooses the delay too, so leave delay out')
        if self.delay is not None and self.delay > self.first_every:
            raise ConfigError(
                f"delay is {self.delay}, but a result must be applied before the next round, which "
                f"starts after every={self.first_every} steps"
            )

    @property
    def seconds(self) -> float | None:
        """The length of a round, if that is given as a time."""
        return _seconds_in(self.every) if isinstance(self.every, str) else None

    @property
    def first_every(self) -> int:
        return self.every if isinstance(self.every, int) else 1

    def fragments_for(self, size: int) -> int:
        most = _MOST_FRAGMENTS if self.every == AUTO else min(self.first_every, _MOST_FRAGMENTS)
        return self.fragments or min(max(size // _FRAGMENT_SIZE, 1), most)

    def delay_for(self, every: int) -> int:
        if self.delay is not None:
            return self.delay
        return every if self.every == AUTO else 1

    def inner_rate(self, every: int, workers: int, rule: UpdateRule | None) -> float:
        """What the optimizer's learning rate is to be multiplied by. Workers that seldom meet
        drift apart less at a lower one, which the outer optimizer makes up for."""
        return max(every**-_SLOWING, _SLOWEST) if self._is_boosted(workers, rule) else 1.0

    def outer(self, every: int, workers: int, rule: UpdateRule | None, inner: float) -> Outer:
        if not self._is_boosted(workers, rule):
            momentum = self.outer_momentum or 0.0
            return Outer(self.outer_lr or 1.0, momentum, momentum)
        momentum = math.exp(-min(every / _MEMORY_STEPS, 1 / _MEMORY_ROUNDS))
        slow = _BOOST / inner * (1 - momentum)
        at_once = min(inner**-0.5, _MOST_GAIN - slow / (1 + momentum))
        return Outer(at_once, momentum, slow / at_once)

    def _is_boosted(self, workers: int, rule: UpdateRule | None) -> bool:
        is_default = self.outer_lr is None and self.outer_momentum is None
        return is_default and workers > 1 and rule is not None and not rule.is_sgd

    def _read_count(self, name: str, least: int, other: str = "") -> None:
        if (value := getattr(self, name)) is not None:
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            if not is_number or not least <= value < math.inf or value != int(value):
                raise ConfigError(
                    f"{name} must be a whole number from {least}{other}, not {value!r}"
                )
            object.__setattr__(self, name, int(value))

    def _read_number(self, name: str, expected: str, least: float, beyond: float) -> None:
        if (value := getattr(self, name)) is not None:
            if not isinstance(value, numbers.Real) or not least <= float(value) < beyond:
                raise ConfigError(f"{name} must be a number {expected}, not {value!r}")
            object.__setattr__(self, name, float(value))


def _seconds_in(text: str) -> float | None:
    found = _TIME.fullmatch(text.strip().lower())
    seconds = float(found[1]) * _UNITS[found[2]] if found and found[2] in _UNITS else 0
    return seconds if 0 < seconds < math.inf else None


def for_changes(name: str, spec: Spec) -> Spec:
    """A parameter's settings, as they apply to the changes in its weights."""
    if spec.mu is not None:
        raise ConfigError(
            f"{name}: momentum='nesterov' is for gradients. With local steps the optimizer keeps "
            "its momentum, so leave that setting out"
        )
    if "ef" in spec.opted_out:
        raise ConfigError(
            f"{name}: ef=none is for gradients. Local steps keep what the codec drops, unless you "
            "pass residual_decay=0"
        )
    return replace(spec.with_kernel(name), ef=spec.lossy, server_only=spec.lossy)
