"""Runs a model's local steps by votes, for workers that come and go or that keep time by the clock.

One vote travels with each round. All workers read it between the same two rounds, and so agree on
when to regroup, who leaves, how long the next round counts as, and when all have finished.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from ...compression.partition import Array
from ...runtime.block import Block
from ...runtime.group import Group
from ...runtime.handle import Handle
from ...transport.link import Interrupted
from .steps import LocalSteps

# A vote has a row for each worker, which is all zeros for one that has dropped out.
_PRESENT, _TRAINING, _REGROUP, _LEAVING, _CHECKSUM, _OWN_STEPS, _STEP = range(7)
_END = "the end of local steps"


@dataclass
class _Vote:
    handle: Handle[Array]
    due: int  # the tick after which it is read


class Lockstep:
    """Every optimizer's weights are exchanged after the steps of the first one."""

    def __init__(self, group: Group, label: str, algorithms: Sequence[LocalSteps]) -> None:
        self.block: Block | None = None  # where workers come and go
        self._group, self._label, self._algorithms = group, label, algorithms
        self._first, self._seconds = algorithms[0], algorithms[0].recipe.seconds
        self._formations = group.engine.formations
        for each in algorithms:
            each.counts_heads = False
        self.restart()

    def restart(self) -> None:
        """Nothing is under way."""
        self._vote: _Vote | None = None
        self._outcome: Array | None = None  # of a vote that calls for regrouping
        self._own_steps = self._ticks = 0  # the first since its last vote
        self._round_ends = time.monotonic() + (self._seconds or 0)

    def before_step(self) -> None:
        with self._in_earnest():
            self._act(is_training=True)

    def after_step(self) -> None:
        self._own_steps += 1
        for each in self._algorithms:
            each.count_step()
        with self._in_earnest():
            try:
                self._tick(is_training=True)
            except Interrupted as cause:  # all workers regroup at one place in their script
                self._group.engine.pipeline.interrupt(str(cause))

    def finish(self, make_equal: Callable[[], None]) -> None:
        """Returns with the same weights and step count on all workers, and no gap in the ranks.
        `make_equal` sees to the tensors that are not averaged."""
        with self._in_earnest():
            while True:
                has_weights = False
                try:
                    self._act(is_training=False)
                    while self._tick(is_training=False):
                        self._act(is_training=False)
                    self._exchange_rest()
                    make_equal()
                    has_weights = True
                    steps = self._group.allgather_object(self._first.step, f"{self._label}/end()")
                    self._set_step(max(steps))
                    if len(steps) == self._group.size:
                        return
                except Interrupted as cause:
                    self._group.engine.pipeline.interrupt(str(cause))
                assert self.block is not None
                if self.block.regroup(False, _END * has_weights) and has_weights:
                    return

    @contextmanager
    def _in_earnest(self) -> Iterator[None]:
        if self._formations is None:
            yield
        else:
            self._formations.is_catching_up = False
            with self._formations.in_earnest():
                yield

    def _act(self, is_training: bool) -> None:
        """Between two steps, where the workers can regroup."""
        pipeline = self._group.engine.pipeline
        try:
            for each in () if pipeline.is_interrupted else self._algorithms:
                each.before_step()
            if self.block and (votes := self._outcome) is not None and not pipeline.is_interrupted:
                self._apply_all()
                leaving = [*map(int, np.flatnonzero(votes[:, _LEAVING]))]
                self.block.see_off(leaving, int(votes[:, _PRESENT].sum()), self._share_change_of)
        except Interrupted as cause:
            pipeline.interrupt(str(cause))
        if self.block:
            if self._outcome is not None or pipeline.is_interrupted:
                self.block.regroup(is_training)
            self.block.feed_newcomers()

    def _share_change_of(self, rank: int, workers: int) -> None:
        for each in self._algorithms:
            each.share_change_of(rank, workers)

    def _tick(self, is_training: bool) -> bool:
        """Returns False once no worker is training."""
        self._ticks += 1
        ends_round = (
            self._tick_by_clock(is_training) if self._seconds else self._tick_by_steps(is_training)
        )
        if not ends_round or self._outcome is not None:
            return True
        own = np.zeros((self._group.size, _STEP + 1), np.int32)
        own[self._group.rank] = self._ballot(is_training)
        delay = self._first.recipe.delay_for(self._first.every)
        self._vote = _Vote(
            self._first.start_quietly(own, f"{self._label}/vote()"), self._ticks + delay
        )
        if self._seconds:
            for each in self._algorithms:
                each.send_all(weight=max(self._own_steps, 1))
        vote, self._own_steps = self._vote, 0
        if not (delay or self._seconds):
            self._read(self._awaited(vote))
        return is_training or bool(vote.handle.wait()[:, _TRAINING].any())

    def _tick_by_steps(self, is_training: bool) -> bool:
        if self._vote and self._vote.due <= self._ticks:
            self._read(self._awaited(self._vote))
        for each in self._algorithms:
            each.advance(is_training)
        return self._first.is_between_rounds

    def _tick_by_clock(self, is_training: bool) -> bool:
        """A result is applied as soon as it is here, and at the latest before the next is sent."""
        assert self._seconds is not None
        now = time.monotonic()
        is_over = not is_training or now >= self._round_ends
        if is_over or (self._vote and self._vote.handle.done() and self._are_answered()):
            self._take_timed_round()
        if is_over and is_training:  # so that overshooting does not add up from round to round
            self._round_ends = max(self._round_ends, now - self._seconds / 2) + self._seconds
        return is_over

    def _take_timed_round(self) -> None:
        if self._vote:
            self._read(votes := self._awaited(self._vote))
            # An average that is weighted by the steps stands for this many.
            steps = votes[:, _OWN_STEPS].astype(np.float64)
            for each in self._algorithms:
                each.every = round(steps @ steps / steps.sum()) if steps.any() else each.every
            self._set_step(max(self._first.step, int(votes[:, _STEP].max())))
            self._apply_all()

    def _ballot(self, is_training: bool) -> list[int]:
        block = self.block
        regroups = block is not None and block.wants_to_regroup()
        checksum = sum(each.checksum() for each in self._algorithms) % 2**31 if block else 0
        leaves = block is not None and block.is_leaving
        return [1, is_training, regroups, leaves, checksum, self._own_steps, self._first.step]

    def _awaited(self, vote: _Vote) -> Array:
        began = time.monotonic()
        votes = vote.handle.wait()
        self._first.waited += time.monotonic() - began
        return votes

    def _read(self, votes: Array) -> None:
        self._vote, present = None, votes[votes[:, _PRESENT] > 0]
        is_whole = len(present) == len(votes) and len({*present[:, _CHECKSUM]}) == 1
        if not is_whole or votes[:, [_REGROUP, _LEAVING]].any():
            self._outcome = votes

    def _are_answered(self) -> bool:
        return all(each.is_answered for each in self._algorithms)

    def _apply_all(self) -> None:
        for each in self._algorithms:
            each.apply_all()

    def _exchange_rest(self) -> None:
        if self._seconds:
            self._take_timed_round()
        for each in self._algorithms:
            each.exchange_rest()
            if self.block:
                self.block.advance()

    def _set_step(self, step: int) -> None:
        for each in self._algorithms:
            each.step = step
