"""Sends gradients while the backward pass that makes them is still running.

`apply` has the last word. So these rounds are tentative, and a gradient that turns out to have
changed on any worker is sent again on all. The workers decide on both together.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ._parameter import KerasParameter
from ._types import Backward, Tensor

_MOST_MISSES = 2  # steps in a row whose gradients had to be sent again


class _Sent(NamedTuple):
    gradient: Tensor
    mark: object
    numbers: Sequence[float]


class HeadStart:
    def __init__(self, backward: Backward) -> None:
        self.is_on = False  # on all workers alike
        self._backward, self._epoch = backward, object()
        self._sent: dict[KerasParameter, _Sent] = {}
        self._stop: Callable[[], None] = lambda: None
        self._has_heard, self._misses = False, 0

    def follow(self, epoch: object) -> None:
        """The `epoch` changes on all workers when the calls under way are given up."""
        if epoch != self._epoch:
            self._epoch, self._sent, self.is_on = epoch, {}, False

    def watch(
        self,
        loss: object,
        parameters: Sequence[KerasParameter],
        numbers: Sequence[float],
        send: Callable[[KerasParameter, Tensor], None],
    ) -> None:
        """Before a backward pass. `numbers` are those that `send` goes by."""

        def arrived(index: int, gradient: Tensor) -> None:
            self._has_heard = True
            if self.is_on and (parameter := parameters[index]) not in self._sent:
                self._sent[parameter] = _Sent(gradient, self._backward.mark(gradient), numbers)
                send(parameter, gradient)

        self._stop()
        if self._misses < _MOST_MISSES:
            self._stop = self._backward.watch(loss, [each.variable for each in parameters], arrived)

    def end(
        self, gradients: dict[KerasParameter, Tensor | None], numbers: Sequence[float]
    ) -> tuple[dict[KerasParameter, bool], bool]:
        """For each that has been sent, whether that is what `apply` was given. And whether the
        backward pass has been heard at all."""
        self._stop()
        sent, self._sent, has_heard, self._has_heard = self._sent, {}, self._has_heard, False

        def holds(given: Tensor | None, early: _Sent) -> bool:
            is_same = given is not None and self._backward.mark(given) == early.mark
            return is_same and early.numbers == numbers

        return {each: holds(gradients.get(each), early) for each, early in sent.items()}, has_heard

    def settle(self, any_has_heard: bool, any_has_missed: bool, any_accumulates: bool) -> None:
        self._misses = self._misses + 1 if any_has_missed else self._misses * (not self.is_on)
        self.is_on = any_has_heard and not any_accumulates and self._misses < _MOST_MISSES
