"""What a partition remembers between rounds, and how a round is taken back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from ..device.driver import Memory
from . import _kernels, slabs
from .dtypes import Floats

Buffer = Floats | Memory  # float32 on the host or on a GPU
Result = TypeVar("Result")

_LARGEST_RATIO = float(np.finfo(np.float32).max)


@dataclass(slots=True)
class TentativeRound:
    """Stands for one tentative round of a name."""

    kept: bool = False
    extended: bool = False  # the next round builds on it, and they are kept or taken back together


class RoundStart(NamedTuple):
    """How a round stands to the one before it, if that was tentative and has not been kept."""

    takes_back: bool = False
    extends: bool = False
    trial: TentativeRound | None = None  # if the round is tentative itself


@dataclass(slots=True)
class State:
    """The arrays appear on first use, and follow the tensor from host to device and back.

    A tentative round keeps a copy of the state before it. Subtracting the gradient afterwards
    would need a copy too, since the result overwrites the gradient, and would not be exact.
    """

    round: int = 0
    lr: float | None = None
    momentum: Buffer | None = None
    residual: Buffer | None = None
    owed: int = 0  # the bits of Input::owed in kernels.h
    before: "State | None" = None  # the last round, if that was tentative
    trial: TentativeRound | None = None  # in such a copy, that round
    spare: "State | None" = None  # a copy that means nothing now, kept for its memory

    @property
    def is_tentative(self) -> bool:
        """Whether the last round was tentative, and has not been kept. Servers are not told."""
        return bool(self.before and self.before.is_fallback)

    @property
    def is_fallback(self) -> bool:
        """Whether this is the copy from before such a round."""
        return bool(self.trial and not self.trial.kept)

    @property
    def kept(self) -> "State":
        return self.before if self.before and self.is_tentative else self

    def lies_on(self, device: int | None) -> bool:
        """Whether all its arrays do, and its copy's. None stands for the host."""
        for each in (self.momentum, self.residual):
            if each is not None and (each.device if isinstance(each, Memory) else None) != device:
                return False
        return self.before is None or self.before.lies_on(device)

    def start_for(self, trial: TentativeRound | None) -> RoundStart:
        """On a worker."""
        extends = bool(self.before and self.before.trial and self.before.trial.extended)
        return RoundStart(self.is_tentative and not extends, self.is_tentative and extends, trial)

    def become(self, other: "State") -> None:
        """Takes its values into the arrays that are here, so that memory is not needed twice."""
        self.spare, self.before = self.before or self.spare, None
        self._copy(other)

    def restart(self) -> None:
        # Freeing a device's memory would wait for all that runs on it.
        self.momentum, self.residual = (
            each.clear() if isinstance(each, Memory) else None
            for each in (self.momentum, self.residual)
        )
        self.owed = 0

    def add(self, momentum: Floats | None, residual: Floats | None) -> None:
        """Takes another worker's over, whether or not the last round is kept."""
        for state in filter(None, (self, self.before)):
            if momentum is not None:
                state.momentum = momentum + (
                    0 if state.momentum is None else on_host(state.momentum)
                )
            if residual is not None:
                own = state.settled_residual()
                state.residual, state.owed = residual + (0 if own is None else own), 0

    def scale_residual(self, factor: float) -> None:
        for state in filter(None, (self, self.before)):
            if (residual := state.settled_residual()) is not None:
                residual *= np.float32(factor)
                state.residual, state.owed = residual, 0

    def drop_arrays(self) -> None:
        """Once another worker has taken them over."""
        for state in filter(None, (self, self.before)):
            state.momentum, state.residual, state.owed, state.spare = None, None, 0, None

    def open_round(self, start: RoundStart, copies: bool = True) -> "State | None":
        """Makes this the state that the coming round starts from.

        Without `copies`, the arrays are only made ready to be written. Their values are
        then in the state that this returns, if it returns one.
        """
        source = self.before if start.takes_back else None
        if self.before and (start.takes_back or start.extends):
            self.before.trial = start.trial or self.before.trial
        elif start.trial:
            spare = self.before or self.spare or State()
            source = self.before = replace(self, before=None, spare=None, trial=start.trial)
            self.momentum, self.residual = spare.momentum, spare.residual
        if source:
            self._copy(source, copies)
        self.spare = None
        if not start.trial:
            self.before = None
        return source

    def advance(self, lr: float | None, finite: bool) -> None:
        self.round += 1
        self.lr = lr or self.lr
        if not finite:
            self.restart()

    def settled_residual(self) -> Floats | None:
        """The true one, which onebit's kernel works out only as the next round reads it."""
        if self.residual is None:
            return None
        x, owed = on_host(self.residual), np.array([self.owed], np.uint32).view(np.float32)

        def settle() -> Floats:
            steps = np.where(x < 0, -owed, owed)
            return np.subtract(x, steps, out=steps)

        return _kernels.in_standard_mode(settle) if self.owed else x

    def worked_backwards(
        self, x: Floats, sent: Floats, mu: float | None, ratio: float | None, old_lr: float | None
    ) -> "State":
        """The state before the last round, to within rounding, for a round that kept no copy.

        Args:
            x: The round's scaled input. This overwrites it.
            sent: What its payload decodes to.
            mu: The momentum's coefficient, if there is one.
            ratio: What it multiplied the residual by, or None if it left the residual alone.
            old_lr: The learning rate that was remembered before it.
        """
        before = State(self.round - 1, old_lr)
        if mu and self.momentum is not None:
            momentum = on_host(self.momentum)
            before.momentum = (momentum - x) / np.float32(mu)
            x += np.float32(mu) * momentum
        before.residual = residual = self.settled_residual()
        if residual is not None and ratio is not None:
            factor = np.float32(ratio)
            before.residual = (residual + sent - x) / factor if factor else None
        return before

    def read_kept(
        self, is_wanted: Callable[["State"], bool], read: Callable[["State"], Result]
    ) -> Result:
        """Reads the copy if it is the wanted one, and else the state itself. Another thread may
        begin a tentative round meanwhile, but that makes its copy before it changes anything."""
        if (before := self.before) and is_wanted(before):
            return read(before)
        result = read(self)
        return read(before) if (before := self.before) and is_wanted(before) else result

    def _copy(self, source: "State", copies: bool = True) -> None:
        self.round, self.lr, self.owed = source.round, source.lr, source.owed
        self.momentum = _copied(source.momentum, self.momentum, copies)
        self.residual = _copied(source.residual, self.residual, copies)


def lr_ratio(old_lr: float | None, lr: float | None) -> float:
    """Rescales a residual, so that it moves the weights as far as it would have at `old_lr`."""
    return min(old_lr / lr, _LARGEST_RATIO) if old_lr and lr else 1.0


def on_device(floats: Buffer | None, device: int, size: int) -> Memory:
    """Moves `size` floats to a GPU, unless they are there. None stands for zeros."""
    if isinstance(floats, Memory) and floats.device == device:
        return floats
    return Memory(device, 4 * size, None if floats is None else on_host(floats))


def on_host(floats: Buffer) -> Floats:
    return floats.to_host().view(np.float32) if isinstance(floats, Memory) else floats


def _copied(source: Buffer | None, room: Buffer | None, copies: bool) -> Buffer | None:
    """Uses the room if it is in the right place, since fresh pages cost more than the copy."""
    if source is None:
        return None
    if isinstance(source, Memory):
        if not isinstance(room, Memory) or room.device != source.device:
            room = Memory(source.device, source.size)
        if copies:
            room.start_copy_of(source)
        return room
    if not isinstance(room, np.ndarray):
        room = slabs.zeros(source.size)
    if copies:
        np.copyto(room, source)
    return room
