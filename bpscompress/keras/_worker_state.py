"""What a distributed optimizer holds on this worker beside its variables: residuals, momenta in
front of the codec, and a round's passes so far. This saves it, loads it and broadcasts it."""

import weakref
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..checkpoint import worker_state
from ..compression.partition import Array
from ..runtime.default import default_job, is_initialized
from ..runtime.group import Group
from ..runtime.job import Job
from . import _compat
from ._import import keras
from ._names import Names
from ._passes import Passes
from ._saved import Saved
from ._types import Optimizer, Variable

_KEY = "variable"  # each has a state of its own, since it gets its name when it is first exchanged

_by_counter: weakref.WeakValueDictionary[int, "WorkerState"] = weakref.WeakValueDictionary()


class WorkerState:
    def __init__(self, optimizer: Optimizer, names: Names, passes: Passes) -> None:
        """`optimizer` is the one that updates, inside any loss scaling."""
        self._optimizer, self._names, self._passes = weakref.ref(optimizer), names, passes
        self._counter = optimizer.variables[0]
        _by_counter[id(self._counter)] = self
        self.has_history = False  # it has been loaded, or has counted a pass
        self._waiting: dict[int, Array | None] = {}  # loaded for variables that have no name yet
        self._loaded_shapes: list[list[int]] = []
        self._last_pass_in: tuple[Group, int] | None = None  # with its job's count of resumes
        self._job: Job | None = None  # of its last round; a model may be saved after shutdown()

    def save(self) -> Saved:
        states = {
            position: self._job.registry.save({_KEY: name})
            for position, name in self._names.by_position().items()
            if self._job and position not in self._waiting
        }
        return Saved(
            self._shapes() or self._loaded_shapes,
            {i: state for i, state in (states | self._waiting).items() if state is not None},
            self._passes.count,
            {i: _copy_on_host(total) for i, total in self._passes.totals.items()},
        )

    def load(self, saved: Saved) -> None:
        if not self._fits(saved.shapes):
            return
        self.has_history, self._loaded_shapes = True, saved.shapes
        self._waiting = dict.fromkeys(self._names.by_position()) | saved.states
        self._passes.count = saved.passes
        self._passes.totals = {i: _copy_on_host(total) for i, total in saved.totals.items()}
        if (
            is_initialized()
            and self._names.are_of(job := default_job())
            and not job.engine.suspended
        ):
            self.hand_over(job)

    def check_fit(self) -> None:
        """For what was loaded before the optimizer was built."""
        if not self._fits(self._loaded_shapes):
            self.load(Saved())
        self._loaded_shapes = []

    def before_pass(self, group: Group) -> None:
        """At a job's first, those that have loaded nothing follow the first worker that has."""
        if self._last_pass_in != (group, group.engine.resumes):
            self._last_pass_in = group, group.engine.resumes
            everyones = group.allgather_object(self.has_history, "optimizer/loaded()")
            if any(everyones) and not all(everyones):
                _broadcast(group, self, everyones.index(True), not self.has_history)
        self.has_history = True

    def hand_over(self, job: Job) -> None:
        """Gives the job what has been loaded for the variables that have names in it."""
        self._job = job
        for position, name in self._names.by_position().items() if self._waiting else ():
            if position in self._waiting:
                job.registry.load({_KEY: name}, self._waiting[position])
                del self._waiting[position]

    def _shapes(self) -> list[list[int]]:
        optimizer = self._optimizer()
        variables = [] if optimizer is None else _compat.trained_variables(optimizer)
        return [[int(length) for length in variable.shape] for variable in variables]

    def _fits(self, shapes: list[list[int]]) -> bool:
        """Weights may be loaded to train other variables, and then the rest is another's state."""
        return not shapes or self._shapes() in ([], shapes)


def owners_of(variables: Sequence[Variable]) -> dict[int, WorkerState]:
    """By the index at which a distributed optimizer's count of updates is among the variables."""
    found = {index: _by_counter.get(id(variable)) for index, variable in enumerate(variables)}
    return {index: state for index, state in found.items() if state is not None}


def broadcast_states(
    group: Group, owners: dict[int, WorkerState], values: Sequence[Array], root: int
) -> None:
    """Goes with a broadcast of variables, which have these values here. A worker whose optimizer
    is at the root's step keeps its own state."""
    own = {index: (state.has_history, int(values[index])) for index, state in owners.items()}
    everyones = group.allgather_object(own, "broadcast/steps()")
    for index, step in everyones[root].items():
        if any(each.get(index, step) != step for each in everyones):
            _broadcast(group, owners.get(index), root, own.get(index, step) != step)


def _broadcast(group: Group, state: WorkerState | None, root: int, takes: bool) -> None:
    own = None
    if state and group.rank == root:
        saved = state.save()
        light = {position: worker_state.for_others(x) for position, x in saved.states.items()}
        own = vars(replace(saved, states=light))
    roots = group.broadcast_object(own, root, "optimizer/state()")
    if state and takes:
        state.load(Saved(**roots))


def _copy_on_host(total: object) -> Array | None:
    if total is None:
        return None
    array = np.asarray(keras.ops.convert_to_numpy(total))
    return array.astype(np.float64 if array.dtype == np.float64 else np.float32)
