"""A step's gradients on their way, for an optimizer or a tape."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import SupportsFloat

from ..algorithms import GradientAveraging, Scaling, UpdateRule
from ..compression.spec import PLAIN
from ..frontend.accumulation import Accumulation
from ..frontend.adam import refuse_updates
from ..frontend.options import spec_for
from ..frontend.process_sets import ProcessSet, group_for_training
from ..runtime.default import default_job, is_initialized
from ..runtime.group import Group
from ..settings import RankInfo
from ._head_start import HeadStart
from ._names import Names
from ._parameter import KerasParameter
from ._passes import Passes
from ._types import Backend, Backward, OptionalTensors, Tensor, Variable
from ._worker_state import WorkerState

_LOCAL_STEPS = (
    "compile with the plain optimizer, and give fit() "
    "callbacks=[bps.callbacks.LocalStepsCallback()]"
)


@dataclass(frozen=True)
class Options:
    settings: Mapping[str, object]
    accumulation: Accumulation
    sparse_as_dense: bool
    process_set: ProcessSet

    @property
    def rank_info(self) -> RankInfo:
        group = group_for_training(self.process_set)
        return RankInfo(group.rank, group.size)


class Gradients:
    def __init__(
        self,
        backend: Backend,
        names: Names,
        options: Options,
        rule: UpdateRule | None = None,
        backward: Backward | None = None,
    ) -> None:
        self._backend, self._names, self._options = backend, names, options
        self.accumulation, self.passes = options.accumulation, Passes()
        self.state: WorkerState | None = None  # an optimizer's
        self._head_start = HeadStart(backward) if backward else None
        self._last: list[KerasParameter] = []  # those of the last step
        # Bad settings fail now, although k may come from the variables.
        spec = spec_for(name := "compression_params", {"k": 1, **options.settings}, None, rule)
        refuse_updates(name, spec, rule, _LOCAL_STEPS)

    def parameters(
        self, variables: Sequence[Variable], rule: UpdateRule | None = None
    ) -> list[KerasParameter]:
        parameters = self._names.parameters(variables, self._backend)
        for parameter in parameters:
            parameter.configure(self._options.settings, rule)
            refuse_updates(parameter.path, parameter.compression(), rule, _LOCAL_STEPS)
        return parameters

    def exchange(
        self,
        parameters: list[KerasParameter],
        gradients: OptionalTensors,
        then: Callable[[OptionalTensors], None],
        loss_scale: SupportsFloat = 1.0,
        lr: SupportsFloat | None = None,
        skips_overflows: bool = False,
    ) -> None:
        """Counts a pass. After a round's last one, hands the results to `then`. In a graph this
        runs once, and what it sets up runs in each step. If a scaler `skips_overflows`, a round
        with any result that is not finite leaves no trace."""
        self._backend.check_usable()
        dense = [None if each is None else self._dense(each) for each in gradients]
        tentative = skips_overflows and any(each.compression() != PLAIN for each in parameters)
        run = partial(self._run, parameters, tentative)
        numbers = [loss_scale] if lr is None else [loss_scale, lr]
        self._backend.exchange(run, dense, numbers, then, not self.accumulation.accumulates)

    def before_backward(
        self, loss: object, loss_scale: SupportsFloat, lr: SupportsFloat | None
    ) -> None:
        """For a pass whose gradients go straight to `exchange`, with these numbers."""
        if not (self._head_start and is_initialized() and self._names.are_of(job := default_job())):
            return
        group, numbers = group_for_training(self._options.process_set), [float(loss_scale)]
        numbers += [] if lr is None else [float(lr)]
        self._head_start.follow(_epoch_of(group))
        averaging = self._names.averaging_in(job, group, ())
        weight = self.accumulation.weight(self._options.rank_info, 1)
        scaling = self.accumulation.scaling(weight, numbers[0])

        def send(parameter: KerasParameter, gradient: Tensor) -> None:
            parameter.lend(gradient, *numbers[1:])
            _start(averaging, parameter, scaling, tentative=True)

        # PowerSGD's rounds have several parts, which all workers must make in one order.
        early = [each for each in self._last if each.compression().info.has_kernel]
        self._head_start.watch(loss, early, numbers, send)

    def _dense(self, gradient: Tensor) -> Tensor:
        tensor, was_sparse = self._backend.dense(gradient)
        if was_sparse and not self._options.sparse_as_dense:
            warnings.warn(
                "sparse gradients are made dense; give them top-k to keep the traffic low. "
                "sparse_as_dense=True turns this warning off",
                stacklevel=1,  # all come from this line, so that Python shows it once
            )
        return tensor

    def _run(
        self,
        parameters: list[KerasParameter],
        skips_overflows: bool,
        gradients: OptionalTensors,
        numbers: list[float],
        in_graph: bool,
    ) -> OptionalTensors | None:
        job, (loss_scale, *lr) = default_job(), numbers
        job.engine.check()
        group, rank_info = group_for_training(self._options.process_set), self._options.rank_info
        if self.state:
            self.state.before_pass(group)
        if not (wanted := self.accumulation.own_passes(rank_info)):
            warnings.warn(
                "global_batch_count_per_step is below the number of workers, so this worker's "
                "batches count for nothing",
                stacklevel=1,
            )
        if (totals := self.passes.add(parameters, gradients, wanted)) is None:
            return None
        weight = self.accumulation.weight(rank_info, self.passes.end_round())
        averaging = self._names.averaging_in(job, group, parameters)
        if self.state:
            self.state.hand_over(job)
        scaling = self.accumulation.scaling(weight, loss_scale)

        early, has_heard, head_start = dict[KerasParameter, bool](), False, self._head_start
        given = dict(zip(parameters, totals, strict=True))
        if head_start:
            head_start.follow(_epoch_of(group))
            early, has_heard = head_start.end(given, numbers)
            self._last = parameters
        is_on = bool(head_start and head_start.is_on)
        start = partial(_start, averaging, scaling=scaling, tentative=skips_overflows or is_on)

        averaging.abandon(but=early)
        for parameter in (each for each in parameters if each not in early):
            parameter.lend(given[parameter], *lr)
            if given[parameter] is not None:
                start(parameter)
        ordered = sorted(parameters, key=lambda each: each.name)
        questions = (
            [[has_heard, not all(early.values()), self.accumulation.accumulates]]
            if head_start
            else []
        )
        missing, answers = averaging.missing(ordered, None, *questions)
        for parameter, gradient in zip(parameters, gradients, strict=True) if in_graph else ():
            if gradient is None and (parameter in averaging.under_way or parameter in missing):
                job.engine.fail(
                    f"has traced a graph with no gradient for {parameter.name!r}, but another "
                    "worker or pass has one. Branch with tf.cond, or set run_eagerly=True"
                )
        for parameter in missing:
            start(parameter)
        sent = averaging.wait()
        if head_start:
            head_start.settle(*answers[0])
            if answers[0][1]:  # all is sent again, which takes the first rounds back
                for parameter in parameters:
                    parameter.lend(given[parameter], *lr)
                for parameter in averaging.missing(
                    ordered, (given[x] is not None for x in ordered)
                )[0]:
                    start(parameter)
                sent = averaging.wait()
        results = [each.take_result() for each in parameters]
        if skips_overflows and not all(
            self._backend.is_finite(x) for x in results if x is not None
        ):
            return results
        if skips_overflows or is_on:
            averaging.keep(sent)
        return results


def _start(
    averaging: GradientAveraging, parameter: KerasParameter, scaling: Scaling, tentative: bool
) -> None:
    if averaging.spec_of(parameter) is not parameter.compression():
        averaging.redeclare(parameter)  # a tape has brought other settings
    averaging.gradient_ready(parameter, parameter.gradient(), scaling, tentative=tentative)


def _epoch_of(group: Group) -> object:
    return weakref.ref(group), group.engine.resumes, group.engine.surrenders
