"""Local steps as every front end offers them: one model, with an algorithm for each optimizer."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count
from weakref import WeakKeyDictionary

import numpy as np

from .._errors import ConfigError
from .._log import counted, log
from ..algorithms import LocalSteps, Parameter, Recipe
from ..algorithms.local.keeper import LocalKeeper, Moments, Optimizers
from ..algorithms.local.lockstep import Lockstep
from ..algorithms.local.recipe import CODEC, for_changes
from ..algorithms.replicas import check_same, make_equal
from ..algorithms.space import HOST, Space
from ..checkpoint.registry import KEY
from ..compression.dtypes import is_float
from ..compression.parse import Params, layered, parse_spec, read_keys, wants_momentum
from ..compression.partition import Array
from ..runtime.block import Block
from ..runtime.group import Group
from ..runtime.job import Job


@dataclass
class _Labels:
    """One is free again once its run has ended. So a script that goes on after an exception finds
    its checkpoint, and the servers keep no state for runs that are over."""

    in_use: set[str] = field(default_factory=set)
    abandoned: dict[str, int] = field(default_factory=dict)  # with the job's resumes at that time


_labels: WeakKeyDictionary[Job, _Labels] = WeakKeyDictionary()


def settings_for_changes(params: Params) -> dict[str, object]:
    """The user's keys. If they name no codec, they adjust the default one."""
    keys = read_keys(name := "compression_params", params)
    if "compressor" not in keys and "values" not in keys:
        keys = layered(name, CODEC, keys)
    for_changes(name, parse_spec(name, keys | {"mu": 0} if wants_momentum(name, keys) else keys))
    return keys


class LocalRun:
    """Each optimizer's weights are exchanged after its own steps. So one optimizer's exchange never
    changes weights between another's forward and backward pass."""

    def __init__(
        self, job: Job, recipe: Recipe, slows_steps: bool = True, group: Group | None = None
    ) -> None:
        """A front end that `slows_steps` multiplies the learning rate by `inner_rate`."""
        self._slows_steps, self.group = slows_steps, group or job
        self.job, self._recipe, self._resumes = job, recipe, job.engine.resumes
        self._labels = labels = _labels.setdefault(job, _Labels())
        self._label = next(x for x in (f"local({i})" for i in count()) if x not in labels.in_use)
        self._full_label = self.group.full_name(self._label)
        if (resumes := labels.abandoned.pop(self._label, None)) is not None:
            if resumes == job.engine.resumes and not job.engine.pipeline.is_interrupted:
                # the workers may have stopped at different steps
                job.engine.withdraw_unmatched("new local steps")
            self._release(keeps_loaded=True)
        self._algorithms: list[LocalSteps] = []
        self._not_averaged: list[Parameter] = []
        self._has_finished = False
        self._lockstep: Lockstep | None = None
        self._block: Block | None = None

    @property
    def step(self) -> int:
        return self._algorithms[0].step if self._algorithms else 0

    @property
    def every(self) -> int:
        return self._algorithms[0].every if self._algorithms else self._recipe.first_every

    @property
    def waited(self) -> float:
        return sum(each.waited for each in self._algorithms)

    def start(
        self,
        trained: Sequence[Sequence[Parameter]],
        buffers: Sequence[Parameter],
        frozen: Sequence[Parameter],
        step: int = 0,
        space: Space = HOST,
        optimizers: Optimizers | None = None,
    ) -> None:
        """Gives all workers the first one's model, or else the state that was loaded.

        Args:
            trained: Each optimizer's parameters. Like the others, they get the run's label here.
            buffers: Tensors that change without an optimizer.
            frozen: Tensors that do not change.
            step: The steps so far, unless the state that was loaded has a count.
            space: Where the copies of the weights are kept.
            optimizers: For a worker that joins a running job. By default it gets their moments.
        """
        if not any(trained):
            raise ConfigError("the optimizer has no parameter that needs a gradient")
        for index, parameters in enumerate([[*trained[0], *buffers, *frozen], *trained[1:]]):
            self._name(index, parameters)
        facts = dict[str, object](vars(self._recipe))
        for each in (*chain(*trained), *buffers, *frozen):
            dtype, shape = each.weights().metadata
            facts[each.name.split("/", 2)[2]] = f"{dtype} {shape}"
        for index, parameters in enumerate(trained):
            rule = parameters[0].update_rule() if parameters else None
            kind = rule.optimizer if rule else "an optimizer"
            facts[f"compression {index}"] = sorted({str(x.compression()) for x in parameters})
            facts[f"optimizer {index}"] = f"{kind} on {counted(len(parameters), 'tensor')}"
        formations = self.job.engine.formations  # there a `Block` makes the workers equal
        if not formations:
            check_same(self.group, self._label, facts)

        # A mask that holds Inf has no change that could be averaged.
        flawed = [
            x.name for x in (*chain(*trained), *buffers) if not _is_finite(x.weights().read())
        ]
        if not formations:
            flawed = self.group.broadcast_object(flawed, 0, f"{self._label}/finite()")
        for each in (x for x in chain(*trained) if x.name in flawed):
            raise ConfigError(f"{each.name} holds NaN or Inf, so it cannot be trained")
        floats = [x for x in buffers if is_float(x.weights().metadata[0]) and x.name not in flawed]
        self._not_averaged = [*frozen, *(each for each in buffers if each not in floats)]
        if not formations:
            self._make_equal(self._not_averaged)
        for index, parameters in enumerate(trained):
            label, own = f"{self._label}/{index}", () if index else floats
            self._algorithms.append(
                made := LocalSteps(
                    self.group, label, parameters, self._recipe, own, space, self._slows_steps
                )
            )
            made.step, made.on_fault = made.step or step, self._drop_own_changes
            if not formations:
                made.start()
        if formations or self._recipe.seconds:
            self._lockstep = Lockstep(self.group, self._label, self._algorithms)
        if formations:
            facts["buffers"] = len(floats)
            self._open_block(optimizers or Moments([*chain(*trained)]), facts)
        self._labels.in_use.add(self._label)
        if self.job.rank == 0:
            log.info("%s", self._describe())

    def before_step(self, index: int, new_parameters: Sequence[Parameter] = ()) -> None:
        if self._lockstep is None:
            self._algorithms[index].before_step()
        elif index == 0:
            if self._ignores_loads:
                self._drop_own_changes()
            self._lockstep.before_step()
        if new_parameters:
            self._name(index, new_parameters)
            with (
                formations.in_earnest()
                if (formations := self.job.engine.formations)
                else ExitStack()
            ):
                self._algorithms[index].add(new_parameters)

    def inner_rate(self, index: int) -> float:
        return self._algorithms[index].inner_rate

    def after_step(self, index: int) -> None:
        if self._lockstep is None:
            self._algorithms[index].after_step()
        elif index == 0:
            self._lockstep.after_step()
        if index == 0:
            self.job.engine.progress.count_step(self.step)

    def finish(self) -> None:
        try:
            if self._ignores_loads:
                self._drop_own_changes()
            if self._lockstep:
                self._lockstep.finish(partial(self._make_equal, self._not_averaged))
            else:
                self._finish_side_by_side()
                self._make_equal(self._not_averaged)
        except BaseException:
            self.abandon()
            raise
        if self._block:
            self._block.close()
        self._release(keeps_loaded=False)
        self._labels.in_use.discard(self._label)
        self._has_finished = True

    def abandon(self) -> None:
        """An exception has ended the run. Its state can be saved until the next one starts."""
        if self._block:
            self._block.close()
        self._labels.in_use.discard(self._label)
        self._labels.abandoned[self._label] = self._resumes

    @contextmanager
    def agreed(self, keeps_writes: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            for each in () if self._has_finished else self._algorithms:
                stack.enter_context(each.agreed(keeps_writes))
            yield

    def before_write(self) -> None:
        for each in () if self._ignores_loads else self._algorithms:
            each.before_write()

    def after_write(self) -> None:
        for each in () if self._ignores_loads else self._algorithms:
            each.after_write()

    def save(self) -> Array | None:
        return (
            None if self._has_finished else self.job.registry.state_dict(self._full_label).get(KEY)
        )

    def load(self, saved: Array | None, step: int) -> None:
        if self._ignores_loads:
            return
        self.job.registry.load_state_dict({} if saved is None else {KEY: saved}, self._full_label)
        for each in self._algorithms:
            each.step = each.step or step

    def forget(self) -> None:
        """In place of `start`, drops what earlier runs or their checkpoints have left for it."""
        self.job.registry.drop_arrays(self._full_label)
        self._release(keeps_loaded=False)

    @property
    def _ignores_loads(self) -> bool:
        """A script that resumes from a checkpoint does so on a newcomer too, which knows better."""
        return (formations := self.job.engine.formations) is not None and formations.is_catching_up

    def _open_block(self, optimizers: Optimizers, facts: Mapping[str, object]) -> None:
        formations = self.job.engine.formations
        assert formations is not None
        assert self._lockstep is not None
        parts = self._lockstep, self._algorithms, self._not_averaged, optimizers
        block = LocalKeeper(self.job, *parts, {key: str(x) for key, x in facts.items()}).block
        is_new = formations.awaits_state
        block.open()
        self._block, formations.forgives_calls, formations.is_catching_up = block, True, is_new

    def _finish_side_by_side(self) -> None:
        """A worker that is still training needs all of them to take part."""
        first, *others = self._algorithms
        for each in self._algorithms:
            each.on_fault = each.drop_own_change
        pool = ThreadPoolExecutor(len(others) or 1)
        try:
            finishing = [pool.submit(each.finish) for each in others]
            first.finish()
            for future in finishing:
                future.result()
        finally:
            pool.shutdown(wait=False)

    def _release(self, keeps_loaded: bool) -> None:
        """Clears the label's state, here and on the servers."""
        registry = self.job.registry
        for label in [x for x in registry.holders if x.startswith(f"{self._full_label}/")]:
            del registry.holders[label]
        if not (keeps_loaded and registry.arrays_under(self._full_label)):
            registry.load_state_dict({}, self._full_label)

    def _name(self, index: int, parameters: Sequence[Parameter]) -> None:
        for each in parameters:
            each.name = f"{self._label}/{index}/{each.name}"

    def _make_equal(self, parameters: Sequence[Parameter]) -> None:
        make_equal(self.group, self._label, {each.name: each.weights() for each in parameters})

    def _drop_own_changes(self) -> None:
        for each in self._algorithms:
            each.drop_own_change()

    def _describe(self) -> str:
        parameters = [parameter for each in self._algorithms for parameter in each.parameters]
        codecs = dict.fromkeys(str(x.compression()).replace(" ef=vanilla", "") for x in parameters)
        return (
            f"{counted(self.group.size, 'worker')} with local steps: "
            f"every={self._recipe.every or 1}, {' and '.join(codecs)} "
            f"on {counted(len(parameters), 'tensor')}"
        )


def _is_finite(values: Array) -> bool:
    return not is_float(values.dtype) or bool(np.isfinite(values).all())
