"""What workers that come and go pass to each other under local steps."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ...compression.partition import Array
from ...runtime.block import Block, Need
from ...runtime.job import Job
from ...runtime.parcels import Parcel, under
from ..base import Parameter
from ..replicas import digest
from .fragment import Fragment
from .lockstep import Lockstep
from .recipe import Outer
from .steps import LocalSteps


class Optimizers(Protocol):
    """A front end's view of them."""

    def read_state(self) -> Parcel: ...

    def write_state(self, state: Parcel) -> None: ...

    def read_schedule(self) -> object:
        """The learning rates, and what decides the next ones. It must be small."""

    def write_schedule(self, schedule: Any) -> None: ...


class Moments:
    """For optimizers that have all their state from the start, and no schedule."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._parameters = parameters

    def read_state(self) -> Parcel:
        return {each.name: each.read_optimizer_state() for each in self._parameters}

    def write_state(self, state: Parcel) -> None:
        for each in self._parameters:
            each.load_optimizer_state(state[each.name])

    def read_schedule(self) -> object:
        return None

    def write_schedule(self, schedule: Any) -> None:
        pass


class LocalKeeper:
    """A `Keeper`. `others` are the tensors that are not averaged, such as frozen ones."""

    has_journal = True

    def __init__(
        self,
        job: Job,
        lockstep: Lockstep,
        algorithms: Sequence[LocalSteps],
        others: Sequence[Parameter],
        optimizers: Optimizers,
        facts: dict[str, str],
    ) -> None:
        self.facts, self.block = facts, Block(job, self)
        self._lockstep, self._algorithms = lockstep, algorithms
        self._others, self._optimizers = others, optimizers
        # Each as it began. A large frozen model need not travel to a worker that has it.
        self._digests = {each.name: digest([each.weights().read()]).hex() for each in others}
        self._is_new = False
        for each in algorithms:
            each.on_applied = self._journal
        lockstep.block = self.block

    def digest(self) -> object:
        arrays = (x for each in self._fragments for x in each.common_arrays().values())
        return digest(arrays), self.wishes()

    def clock(self) -> Any:
        clocks = [each.clock for each in self._algorithms]
        are_agreed = all(each.is_agreed for each in self._algorithms)
        return clocks, are_agreed, self._is_new, self._optimizers.read_schedule()

    def wishes(self) -> object:
        return digest([np.array([*self._digests.values()], "S")]).hex()

    def parcel(self, wishes: Any, need: Need) -> Parcel:
        parcel: Parcel = {"digests": self._digests}
        for each in self._fragments:
            parcel |= {f"{each.name}/{key}": x for key, x in each.common_arrays().items()}
            parcel[f"{each.name}/count"] = each.applied
        for other in self._others if need is Need.NEW else ():
            values = other.weights().read()
            if wishes != self.wishes() or values.dtype.kind in "iu":  # such as BatchNorm's count
                parcel[other.name] = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        if need is Need.NEW:
            parcel |= {f"optimizer/{key}": x for key, x in self._optimizers.read_state().items()}
            parcel["clocks"] = [each.clock for each in self._algorithms]
        return parcel

    def take(self, parcel: Parcel, need: Need) -> None:
        if "applied" in parcel:
            name, result, outer, divisor = parcel["applied"]
            fragment = next(each for each in self._fragments if each.name == name)
            fragment.follow(result, Outer(*outer), divisor)
            return
        for fragment in self._fragments:
            fragment.take_over(under(fragment.name, parcel), keeps_change=need is Need.BEHIND)
        for other in (each for each in self._others if each.name in parcel):
            dtype, shape = other.weights().metadata
            other.weights().write(parcel[other.name].view(dtype).reshape(shape))
        self._digests = parcel["digests"]
        if need is Need.NEW:
            self._optimizers.write_state(under("optimizer", parcel))
            self._is_new = True
            for each, clock in zip(self._algorithms, parcel["clocks"], strict=True):
                each.clock = clock

    def begin(self, clocks: Sequence[Any], was_interrupted: bool) -> None:
        # A newcomer's clock is that of its snapshot, which is older.
        latest, _, _, schedule = max(clocks, key=lambda each: (each[0][0][1::-1], not each[2]))
        if self._is_new or latest[0][0] != self._algorithms[0].step:
            self._optimizers.write_schedule(schedule)
        have_agreed = any(each[1] for each in clocks)
        for each, clock in zip(self._algorithms, latest, strict=True):
            if have_agreed:
                each.go_on_from(clock, was_interrupted)
            else:  # they may have loaded rounds that were under way
                each.start()
        self._is_new = False
        self._lockstep.restart()

    @property
    def _fragments(self) -> list[Fragment]:
        return [fragment for each in self._algorithms for fragment in each.fragments]

    def _journal(self, fragment: Fragment, result: Array, outer: Outer) -> None:
        self.block.journal({"applied": (fragment.name, result, tuple(outer), fragment.divisor)})
