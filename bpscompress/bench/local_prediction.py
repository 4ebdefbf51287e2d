"""How long a step takes with local steps, or with accumulation. docs/choosing.md has the model."""

import math
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from ..algorithms.local.recipe import AUTO, CODEC, Recipe, for_changes
from ..compression.parse import parse_spec
from .prediction import Cuts, Prediction, Setup, Traffic, predict
from .shapes import Tensors, total_elements
from .speeds import KernelSpeeds, Transport

CHANGES = for_changes("", parse_spec("", CODEC))
MOST_WAITING = 0.1  # of a worker's time, as under every="auto"
_MOST_STEPS = 10_000


class Rounds(NamedTuple):
    """Local steps under one setting. The times are in seconds."""

    every: int | Literal["auto"]
    steps: int  # in a round
    sent: int  # in a round
    exchange: float  # of the whole model
    step: float
    waiting: float  # the share of the time


class LocalPredictor:
    """`arithmetic` is the seconds that a round costs a worker for each weight, beside the codec."""

    def __init__(
        self,
        tensors: Tensors,
        cuts: Cuts,
        kernels: KernelSpeeds,
        arithmetic: float,
        transport: Transport,
        compute: float,
    ) -> None:
        self._size, self._tensors = total_elements(tensors), len(tensors)
        self._cuts, self._transport, self._compute = cuts, transport, compute
        # A worker encodes and decodes between two steps, on the thread that trains.
        self._own_work = self._size * (kernels.worker + arithmetic)
        self._kernels = kernels._replace(worker=0)
        self._exchange = cache(self._exchange_of)

    def choices(self, setup: Setup) -> list[Rounds]:
        """`every=1`. If that waits too long, also the least `every` that does not, and "auto"."""
        first = self.rounds(setup, 1)
        if first.waiting < MOST_WAITING:
            return [first]
        found = [first]
        for is_auto in (False, True):
            longer = (self.rounds(setup, steps, is_auto) for steps in range(2, _MOST_STEPS + 1))
            if enough := next((each for each in longer if each.waiting < MOST_WAITING), None):
                found.append(enough)
        return found

    def rounds(self, setup: Setup, steps: int, is_auto: bool = False) -> Rounds:
        recipe = Recipe(AUTO if is_auto else steps)
        count = min(recipe.fragments_for(self._size), self._tensors)
        sent, whole = self._exchange(setup, 1)
        _, fragment = self._exchange(setup, count)
        busy = steps * self._compute + self._own_work
        if is_auto:
            # A fragment has until its own next turn, but all of them share the link.
            total = max(busy, whole - setup.round_trip, fragment + self._own_work / count)
        else:
            total = busy + count * max(fragment - recipe.delay_for(steps) * self._compute, 0)
        return Rounds(
            AUTO if is_auto else steps, steps, sent, whole, total / steps, 1 - busy / total
        )

    def _exchange_of(self, setup: Setup, fragments: int) -> tuple[int, float]:
        """The bytes and the seconds for one of so many equal fragments."""
        flat: Tensors = {"": (np.dtype("float32"), (math.ceil(self._size / fragments),))}
        traffic = Traffic(flat, CHANGES, self._cuts._replace(min_compress_bytes=0))
        return traffic.sent, predict(traffic, setup, self._kernels, self._transport, 0).exchange


def batches_to_accumulate(alone: Prediction, compute: float) -> int:
    """How many batches a step needs to wait little, if `alone` is a step of one batch.

    Only the last batch overlaps the exchange, so the others do not shorten the wait.
    """
    missing = alone.waiting / MOST_WAITING - alone.step
    return 1 + math.ceil(missing / compute) if missing > 0 and compute else 1
