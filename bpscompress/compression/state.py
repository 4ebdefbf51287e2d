"""What a partition remembers between rounds, and how a round is taken back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..device.driver import Memory
from . import _kernels

Floats = NDArray[Any] | Memory
Result = TypeVar("Result")


@dataclass(slots=True)
class Trial:
    """Stands for one tentative round of a name."""

    kept: bool = False


@dataclass(slots=True)
class State:
    """The arrays appear on first use, and follow the tensor from host to device and back.

    A tentative round keeps a copy of the state before it. Subtracting the gradient afterwards
    would need a copy too, since the result overwrites the gradient, and would not be exact.
    """

    round: int = 0
    rate: float | None = None
    momentum: Floats | None = None
    residual: Floats | None = None
    owed: int = 0  # the bits of Input::owed in kernels.h
    before: "State | None" = None  # the last round, if that was tentative
    trial: Trial | None = None  # in such a copy, that round

    @property
    def on_trial(self) -> bool:
        """Whether the last round was tentative, and has not been kept. Servers are not told."""
        return bool(self.before and self.before.is_fallback)

    @property
    def is_fallback(self) -> bool:
        """Whether this is the copy from before such a round."""
        return bool(self.trial and not self.trial.kept)

    @property
    def kept(self) -> "State":
        return self.before if self.before and self.on_trial else self

    def become(self, other: "State") -> None:
        """Takes its values into the arrays that are here, so that memory is not needed twice."""
        self.before = None
        self._copy(other)

    def restart(self) -> None:
        # Freeing a device's memory would wait for all that runs on it.
        self.momentum, self.residual = (
            each.clear() if isinstance(each, Memory) else None
            for each in (self.momentum, self.residual)
        )
        self.owed = 0

    def open_round(self, takes_back: bool, trial: Trial | None = None) -> None:
        """Takes the last round back if asked to. With a `trial`, the coming round is tentative."""
        if takes_back and self.before:
            self._copy(self.before)
            self.before.trial = trial or self.before.trial
        elif trial:
            spare, self.before = self.before or State(), None
            spare._copy(self)
            spare.trial, self.before = trial, spare
        if not trial:
            self.before = None

    def advance(self, lr: float | None, finite: bool) -> None:
        self.round += 1
        self.rate = lr or self.rate
        if not finite:
            self.restart()

    def settled_residual(self) -> NDArray[Any] | None:
        """The true one, which onebit's kernel works out only as the next round reads it."""
        if self.residual is None:
            return None
        x, owed = on_host(self.residual), np.array([self.owed], np.uint32).view(np.float32)

        def settle() -> NDArray[Any]:
            steps = np.where(x < 0, -owed, owed)
            return np.subtract(x, steps, out=steps)

        return _kernels.in_standard_mode(settle) if self.owed else x

    def read_kept(
        self, is_wanted: Callable[["State"], bool], read: Callable[["State"], Result]
    ) -> Result:
        """Reads the copy if it is the wanted one, and else the state itself. Another thread may
        begin a tentative round meanwhile, but that makes its copy before it changes anything."""
        if (before := self.before) and is_wanted(before):
            return read(before)
        result = read(self)
        return read(before) if (before := self.before) and is_wanted(before) else result

    def _copy(self, source: "State") -> None:
        self.round, self.rate, self.owed = source.round, source.rate, source.owed
        self.momentum = _copied(source.momentum, self.momentum)
        self.residual = _copied(source.residual, self.residual)


def on_host(floats: Floats) -> NDArray[Any]:
    return floats.to_host().view(np.float32) if isinstance(floats, Memory) else floats


def _copied(source: Floats | None, room: Floats | None) -> Floats | None:
    """Uses the room if it is in the right place, since fresh pages cost more than the copy."""
    if source is None:
        return None
    if isinstance(source, Memory):
        if not isinstance(room, Memory) or room.device != source.device:
            room = Memory(source.device, source.size)
        room.start_copy_of(source)
        return room
    if not isinstance(room, np.ndarray):
        return source.copy()
    np.copyto(room, source)
    return room
