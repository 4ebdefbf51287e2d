"""When each fragment is sent and applied, and how the workers start, resume and finish."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np

from ..._errors import ConfigError
from ..._log import log
from ...checkpoint.arrays import Arrays
from ...compression.partition import Array
from ...compression.spec import PLAIN, Spec
from ...runtime.group import Group
from ...runtime.handle import Handle
from ..base import Algorithm, Parameter
from ..replicas import digest, make_equal
from ..space import HOST, Space
from . import saving
from .fragment import Fragment, split
from .pace import Pace
from .recipe import AUTO, Outer, Recipe, for_changes

_BUFFERS_SHARE = 0.1  # of the bytes, at most
_NOT_FINITE = "cannot train, because the agreed weights are not finite"


@dataclass(eq=False)
class _Slot:
    """A fragment's place in the schedule."""

    fragment: Fragment
    end: float  # the share of a round after which it is sent
    period: int = 0  # for buffers, which are sent in every so many rounds. It is 0 for weights
    due: int = 0  # the tick at which its round is applied
    steps: int = 0  # since it was last sent
    headcount: Handle[Array] | None = None
    sent_at: float = 0.0
    latency: float = 0.0


class LocalSteps(Algorithm):
    """Each worker runs its own optimizer, and no gradient is exchanged.

    Results are applied a fixed number of steps after they were sent, so they do not depend on
    timing. See Douillard et al., "DiLoCo" (arXiv:2311.08105) and "Streaming DiLoCo"
    (arXiv:2501.18512), and Sarfi et al., "SparseLoCo" (arXiv:2508.15706).

    Args:
        recipe: The settings, which must be the same on all workers.
        buffers: Floats that change without an optimizer, such as BatchNorm's statistics. They are
            averaged as they are, since a codec could make a variance negative.
        space: Where the agreed weights lie, if it can run their codec.
        slows_steps: Whether the front end multiplies the learning rate by `inner_rate`.
    """

    def __init__(
        self,
        group: Group,
        label: str,
        parameters: Iterable[Parameter],
        recipe: Recipe,
        buffers: Sequence[Parameter] = (),
        space: Space = HOST,
        slows_steps: bool = False,
    ) -> None:
        super().__init__(group, label)
        self._space, self._slows_steps = space, slows_steps
        self.recipe, self.every, self.step = recipe, recipe.first_every, 0
        self.waited = 0.0  # seconds
        self.on_fault: Callable[[], None] = self.drop_own_change
        self.on_applied: Callable[[Fragment, Array, Outer], None] = lambda *_: None
        self.counts_heads = True  # unless a `Lockstep` finds out when all have finished
        # A worker that has finished its steps goes on ticking until all have.
        self._tick = self._phase = self._rounds = self._faults = 0
        self._slots: list[_Slot] = []
        self._pace = Pace(group, label) if recipe.every == AUTO else None
        self._set_aside: dict[Parameter, Array] = {}
        self.is_agreed = False  # whether the workers have compared their state since it was set
        self._before_write: bytes | None = None  # the weights' digest, if a load has begun
        self._has_loaded = False  # state that stays in the registry until the next step
        self._was_changed = False  # by a load, since that digest
        self._resumes = group.engine.resumes
        self.add(list(parameters))
        if buffers:
            fragment = Fragment(group, label, buffers, PLAIN, Recipe())
            others = sum(each.payload_bytes for each in self.fragments)
            period = math.ceil(fragment.payload_bytes / (_BUFFERS_SHARE * others or math.inf))
            self._slots.append(_Slot(fragment, 1.0, max(period, 1)))
        group.registry.holders[group.full_name(label)] = self
        self.after_load()

    @property
    def inner_rate(self) -> float:
        rule = self.parameters[0].update_rule() if self.parameters and self._slows_steps else None
        return self.recipe.inner_rate(self.every, self.group.size, rule)

    @property
    def is_between_rounds(self) -> bool:
        return self._phase == 0

    @property
    def is_answered(self) -> bool:
        """Whether `apply_all` would not have to wait."""
        return all(each.round.done for each in self.fragments if each.round)

    def add(self, parameters: Sequence[Parameter]) -> None:
        """Also trains these from now on. All workers add them at the same step."""
        by_spec: dict[Spec, list[Parameter]] = {}
        for parameter in parameters:
            spec = for_changes(parameter.name, parameter.compression())
            by_spec.setdefault(spec, []).append(parameter)
        for spec, alike in by_spec.items():
            runs = split(alike, self.recipe)
            for number, run in enumerate(runs, 1):
                fragment = Fragment(self.group, self.label, run, spec, self.recipe, self._space)
                fragment.adopt_weights()
                self._slots.append(_Slot(fragment, number / len(runs)))
                if self.is_agreed:
                    self._agree_on_weights([fragment])
        self.parameters += parameters

    def start(self) -> None:
        """Makes the workers agree on their state, unless they do. All workers call this."""
        self._notice_writes()
        if self.is_agreed:
            return
        rounds = [(x.fragment.name, x.due) for x in self._slots if x.fragment.round]
        are_done = self.is_answered
        shared = [(each.space, x) for each in self.fragments for x in (each.agreed, each.velocity)]
        own = (
            self.clock,
            digest(space.to_host(x) for space, x in shared if x is not None),
            self._is_own,
            are_done,
            rounds,
            [each.count for each in self.fragments],
        )
        everyone = self.group.allgather_object(own, f"{self.label}/start()")
        if not (self._is_own and are_done) or any(each != own for each in everyone):
            # The weights still hold all that was sent, so the rounds under way can be dropped.
            self.clock = everyone[0][0]
            for fragment, count in zip(self.fragments, everyone[0][-1], strict=True):
                fragment.round, fragment.count = None, count  # random codecs draw by the count
            if len({each[1] for each in everyone}) > 1:
                # An interrupt leaves the workers a round apart at most, each with a change to send.
                ticks = [clock[1] for clock, *_ in everyone]
                are_close = max(ticks) - min(ticks) <= 2 * self.every
                keeps_changes = are_close and all(each[2] for each in everyone)
                with self.agreed() if keeps_changes else nullcontext():
                    self._agree_on_weights(self.fragments)
        self.is_agreed = True

    def before_step(self) -> None:
        if self._set_aside:
            raise ConfigError("the optimizer cannot step inside agreed(), which lends the weights")
        if self._resumes != self.group.engine.resumes:
            raise ConfigError("local steps cannot go on after resume(); start them anew")
        self.start()
        if self._has_loaded:
            self.group.registry.drop_arrays(self.group.full_name(self.label))
            self._has_loaded = False

    def after_step(self) -> None:
        self.count_step()
        self.advance(is_training=True)

    def count_step(self) -> None:
        self.step += 1
        for slot in self._slots:
            slot.steps += 1

    def finish(self) -> None:
        """Exchanges all that is left, so that every worker ends with the same weights.

        A worker that has taken fewer steps than another takes part in that one's rounds first.
        """
        self.before_step()
        while self.advance(is_training=False):
            pass
        self.exchange_rest()

    def send_all(self, weight: float) -> None:
        """A whole round at once, in place of `advance`."""
        self._tick, self._rounds = self._tick + 1, self._rounds + 1
        for slot in (x for x in self._slots if not x.period or self._rounds % x.period == 0):
            self._send(slot, self._tick, weight)

    def apply_all(self) -> None:
        for slot in (each for each in self._slots if each.fragment.round):
            self._apply(slot, is_late=True)

    def share_change_of(self, rank: int, workers: int) -> None:
        for slot in (each for each in self._slots if not each.period):
            slot.fragment.share_change_of(rank, workers)

    def checksum(self) -> int:
        return sum(each.checksum() for each in self.fragments)

    def go_on_from(self, clock: tuple[int, ...], was_interrupted: bool) -> None:
        """The workers have regrouped, and agree on all else."""
        self.clock, self.is_agreed, self._before_write = clock, True, None
        self._pace = self._pace and Pace(self.group, self.label)
        for fragment in self.fragments:
            fragment.drop_round(reminds_servers=was_interrupted)

    def exchange_rest(self) -> None:
        self.apply_all()
        for fragment in self.fragments:
            self._average_on_host(fragment)
            if not fragment.send_rest():
                self._report_fault()
                if not fragment.send_rest():
                    self.group.engine.fail(_NOT_FINITE)
        for fragment in self.fragments:
            fragment.apply_rest()

    @contextmanager
    def agreed(self, keeps_writes: bool = False) -> Iterator[None]:
        """The model holds the agreed weights meanwhile. This involves no other worker.

        With `keeps_writes`, weights that are written meanwhile are a new start, as after a load.
        """
        if self._set_aside:
            yield
            return
        self._notice_writes()
        parameters = [parameter for each in self.fragments for parameter in each.parameters]
        self._set_aside = {each: np.array(each.weights().read()) for each in parameters}
        lent = None
        try:
            for fragment in self.fragments:
                fragment.write_agreed()
            lent = self._digest_of_weights() if keeps_writes else None
            yield
        finally:
            own, self._set_aside = self._set_aside, {}
            if lent and lent != self._digest_of_weights():
                self._start_anew()
            else:
                for parameter, weights in own.items():
                    parameter.weights().write(weights)

    def drop_own_change(self) -> None:
        """Goes back to the agreed weights, and restarts an optimizer whose state is not finite."""
        for fragment in self.fragments:
            fragment.drop_own_change()
        for parameter in self.parameters:
            parameter.restart_broken_optimizer()

    def before_write(self) -> None:
        """The script is about to load weights or an optimizer's state of its own."""
        if self._before_write is None and not self._set_aside:
            self._before_write, self._was_changed = self._digest_of_weights(), False

    def after_write(self) -> None:
        """State that was loaded before has this worker's own values, which are the better ones."""
        if self._has_loaded and not self._set_aside:
            self.after_load()
        elif self._before_write:
            self._was_changed |= self._before_write != self._digest_of_weights()

    def arrays_to_save(self, finish_calls: bool) -> Arrays:
        self._notice_writes()
        owner = self.group.rank, self.group.size
        found: Arrays = {self.label: {"clock": np.array(self.clock), "owner": np.array(owner)}}
        for slot in self._slots:
            if finish_calls:
                slot.fragment.wait()
            found |= saving.arrays_of(slot.fragment, self._set_aside)
            found[slot.fragment.name]["due"] = np.array(slot.due)
        return {self.group.full_name(name): arrays for name, arrays in found.items()}

    def before_load(self, finish_calls: bool) -> None:
        if self._set_aside:
            raise ConfigError("state cannot be loaded inside agreed(), which lends the weights")
        for fragment in self.fragments if finish_calls else ():
            fragment.wait()

    def after_load(self) -> None:
        loaded = self._loaded()
        saving.check_fit(self.fragments, loaded)
        for slot in self._slots:
            saving.restore(slot.fragment, loaded)
            slot.due = int(loaded.get(slot.fragment.name, {}).get("due", 0))
        own = loaded.get(self.label, {})
        self.clock = tuple(map(int, own.get("clock", (0, 0, 0, 0, 1))))
        is_its_owner = [*own.get("owner", ())] == [self.group.rank, self.group.size]
        self._is_own = is_its_owner and saving.has_own_weights(self.fragments, loaded)
        self._pace = self._pace and Pace(self.group, self.label)
        self.is_agreed, self._has_loaded, self._before_write = False, bool(loaded), None

    @property
    def clock(self) -> tuple[int, ...]:
        return self.step, self._tick, self._phase, self._rounds, self.every

    @clock.setter
    def clock(self, clock: tuple[int, ...]) -> None:
        self.step, self._tick, phase, self._rounds, every = clock
        self.every = every if isinstance(self.recipe.every, str) else self.every
        self._phase = phase % self.every

    @property
    def fragments(self) -> list[Fragment]:
        return [slot.fragment for slot in self._slots]

    def _loaded(self) -> Arrays:
        found = self.group.registry.arrays_under(label := self.group.full_name(self.label))
        return {self.label + name.removeprefix(label): arrays for name, arrays in found.items()}

    def advance(self, is_training: bool) -> bool:
        """One tick. Returns False, and sends nothing, once no worker is training."""
        self._tick, self._phase = self._tick + 1, self._phase + 1
        sending = []
        for slot in self._slots:
            is_sent = math.ceil(slot.end * self.every - 1e-9) == self._phase
            if is_sent and (not slot.period or (self._rounds + 1) % slot.period == 0):
                sending.append(slot)
            if slot.fragment.round and (slot.due <= self._tick or slot in sending[-1:]):
                self._apply(slot, is_late=True)
        # Every round comes with a count of the workers that are still training.
        for slot in sending if self.counts_heads else ():
            count, name = np.array([is_training], np.float32), f"{slot.fragment.name}/training()"
            slot.headcount = self.start_quietly(count, name)
        if not is_training and sending and self.counts_heads:
            counts = [slot.headcount.wait()[0] for slot in sending if slot.headcount]
            if not any(counts):
                return False
        delay = self.recipe.delay_for(self.every)
        for slot in sending:
            self._send(slot, self._tick + delay)
        for slot in () if delay else sending:
            self._apply(slot, is_late=False)
        if self._phase == self.every:
            self._phase, self._rounds = 0, self._rounds + 1
            if self._pace:
                self._set_every(self._pace.next_every(self.every, is_training))
        return bool(self._slots)

    def start_quietly(self, array: Array, name: str) -> Handle[Array]:
        engine, metadata = self.group.engine, (array.dtype, array.shape)
        operation = engine.sum(self.group.full_name(name), metadata, False, announce=False)
        return Handle(engine, operation, array)

    def _average_on_host(self, fragment: Fragment) -> None:
        if fragment.has_neighbours:
            if not fragment.is_finite():
                self._report_fault()
            began = time.monotonic()
            fragment.average_on_host()
            self.waited += time.monotonic() - began

    def _send(self, slot: _Slot, due: int, weight: float = 0) -> None:
        self._average_on_host(slot.fragment)
        if (payloads := slot.fragment.encode()) is None:
            self._report_fault()
            payloads = slot.fragment.encode()
            if payloads is None:
                self.group.engine.fail(_NOT_FINITE)
        slot.fragment.send(payloads, 0 if slot.period else slot.steps, weight)
        slot.due, slot.steps, slot.sent_at = due, 0, time.monotonic()
        if self._pace and slot.fragment.round and slot.fragment.round.operation:
            slot.fragment.round.operation.future.then(
                lambda _: setattr(slot, "latency", time.monotonic() - slot.sent_at)
            )

    def _apply(self, slot: _Slot, is_late: bool) -> None:
        began = time.monotonic()
        slot.fragment.wait()
        if slot.headcount:
            slot.headcount.wait()
        self.waited += (waited := time.monotonic() - began)
        if self._pace:
            self._pace.note_wait(waited, slot.latency)
        rule = slot.fragment.parameters[0].update_rule()
        outer = self.recipe.outer(self.every, self.group.size, rule, self.inner_rate)
        outer, ended = Outer() if slot.period else outer, slot.fragment.round
        assert ended is not None
        slot.fragment.apply(outer, is_late)
        self.on_applied(slot.fragment, ended.result, outer)

    def _set_every(self, every: int) -> None:
        if every != self.every and self.group.rank == 0:
            log.info("local steps: every=%d from step %d on", every, self.step)
        self.every = every

    def _report_fault(self) -> None:
        self._faults += 1
        if self._faults.bit_count() == 1:
            log.warning(
                "worker %d has weights that are not finite after step %d, so it goes back to those "
                "that all have agreed on%s",
                self.group.engine.rank,
                self.step,
                f". This has happened {self._faults} times" * (self._faults > 1),
            )
        self.on_fault()

    def _agree_on_weights(self, fragments: Sequence[Fragment]) -> None:
        """All workers start afresh from the first one's agreed weights."""
        for fragment in fragments:
            fragment.write_agreed()
        parameters = (parameter for each in fragments for parameter in each.parameters)
        make_equal(self.group, self.label, {each.name: each.weights() for each in parameters})
        for fragment in fragments:
            fragment.adopt_weights()

    def _notice_writes(self) -> None:
        """Weights that the script has loaded are a new start, and not a change to be sent. The
        exception is when it has tried other weights and put these back, which one worker may do."""
        before, self._before_write = self._before_write, None
        if before and not (self._was_changed and before == self._digest_of_weights()):
            self._start_anew()

    def _start_anew(self) -> None:
        step, label = self.step, self.group.full_name(self.label)
        self.group.registry.drop_arrays(label)
        self.group.registry.load_state_dict({}, label)
        self.step = step

    def _digest_of_weights(self) -> bytes:
        return digest(each.weights().read() for each in self.parameters)
