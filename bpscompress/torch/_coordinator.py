"""Several optimizers in one group. A backward pass may reach other ones on each worker, and in
another order, so the workers agree on which exchange before any of them waits."""

from typing import TYPE_CHECKING, Literal
from weakref import WeakKeyDictionary, WeakValueDictionary

from ..algorithms.base import anywhere
from ..runtime.group import Group
from ._backward import PassEnd

if TYPE_CHECKING:
    from ._passes import Passes

Caller = Literal["backward", "synchronize", "step"]  # the call in which a worker exchanges


class Coordinator:
    def __init__(self) -> None:
        self._optimizers: WeakValueDictionary[int, Passes] = WeakValueDictionary()
        self._numbers: set[int] = set()  # with those that are gone, so that all workers agree
        self._pass_end = PassEnd()

    def add(self, number: int, optimizer: "Passes") -> None:
        self._optimizers[number] = optimizer
        self._numbers.add(number)

    def in_pass(self, group: Group) -> None:
        """From inside a backward pass."""
        self._pass_end.call_then(lambda: self._pass_ended(group))

    def exchange(self, group: Group, due: list["Passes"], caller: Caller) -> None:
        """Exchanges these, and any that are due on another worker."""
        if len(numbers := sorted(self._numbers)) > 1:
            optimizers = [self._optimizers.get(number) for number in numbers]
            (wanted,) = anywhere(group, "optimizers", (each in due for each in optimizers))
            chosen = [each for each, is_due in zip(optimizers, wanted, strict=True) if is_due]
            if None in chosen:
                group.engine.fail("has dropped an optimizer that another worker still trains with")
            due = [*filter(None, chosen)]
        for optimizer in due:
            optimizer.exchange(caller)

    def _pass_ended(self, group: Group) -> None:
        if due := [each for each in list(self._optimizers.values()) if each.end_pass()]:
            self.exchange(group, due, "backward")


_by_group: WeakKeyDictionary[Group, Coordinator] = WeakKeyDictionary()


def coordinator_of(group: Group) -> Coordinator:
    return _by_group.setdefault(group, Coordinator())
