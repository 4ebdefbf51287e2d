"""Averages the gradients in every step."""

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..compression.spec import Spec
from ..exchange.catalog import TensorMetadata
from ..exchange.operations import Sum
from ..runtime.group import Group
from .base import Algorithm, Own, Parameter, SumFor, Tensor, Wait, anywhere
from .low_rank import LowRank


class Scaling(NamedTuple):
    """The result is `after` times the workers' average, or sum, of `before` times the gradient.

    The codec and its residual see only what lies between the two, so a loss scale that goes into
    both may change freely.
    """

    average: bool = True
    before: float = 1.0
    after: float = 1.0


_MEAN = Scaling()


class _Declared(NamedTuple):
    name: str  # in the job
    spec: Spec
    momentum: float | None  # the optimizer's, if it was taken over


class GradientAveraging(Algorithm):
    """Synchronous data-parallel training, with gradients compressed in both directions.

    The momentum in front of the codec, and the error feedback that follows the learning rate, are
    from Zheng, Huang and Kwok, "Communication-Efficient Distributed Blockwise Momentum SGD with
    Error-Feedback" (NeurIPS 2019).
    """

    def __init__(self, group: Group, label: str, parameters: Iterable[Parameter] = ()) -> None:
        super().__init__(group, label, parameters)
        self.under_way: dict[Parameter, Wait] = {}
        self._declared: WeakKeyDictionary[Parameter, _Declared] = WeakKeyDictionary()
        self._unannounced: dict[str, TensorMetadata | None] = {}
        self._low_rank = LowRank(group, label)

    def gradient_ready(
        self,
        parameter: Parameter,
        gradient: Tensor,
        scaling: Scaling = _MEAN,
        *,
        priority: int = 0,
        tentative: bool = False,
    ) -> None:
        """Starts its exchange. A `tentative` one leaves no trace in the state unless it is kept."""
        name, spec, _ = self._declared.get(parameter) or self._declare(parameter)
        if not spec.info.has_kernel and self._is_factorized(name, gradient.metadata):
            after = scaling.after * (1 if scaling.average else self.group.size)
            self._low_rank.start(parameter, gradient, spec, (scaling.before, after), tentative)
            self.under_way[parameter] = self._low_rank.finish
            return
        sum_for = self.sum_for(name, scaling, self._lr(parameter, spec), priority, tentative)
        self.under_way[parameter] = gradient.start(self.group.engine, sum_for)

    def before_step(self) -> None:
        """A worker that lacks a gradient which another has sends zeros. A parameter that has a
        gradient on no worker is left out, as it would be in one process."""
        for parameter in self.sent_by_others(self.under_way):
            self.gradient_ready(parameter, parameter.gradient())
        self.wait()

    def missing(
        self,
        parameters: Sequence[Own],
        computed: Iterable[bool] | None = None,
        *questions: Iterable[bool],
    ) -> tuple[list[Own], list[list[bool]]]:
        """Those that some worker has a gradient for, and that this one has not sent. All call this.

        `computed` says which this worker has, if they are not just those under way. A front end's
        own `questions` share the round trip, and come back as `anywhere` would answer them.
        """
        own = (each in self.under_way for each in parameters) if computed is None else computed
        wanted, *answers = anywhere(self.group, self.label, own, *questions)
        pairs = zip(parameters, wanted, strict=True)
        return [each for each, some in pairs if some and each not in self.under_way], answers

    def wait(self) -> list[Parameter]:
        """Waits for the exchanges that are under way, and returns their parameters."""
        waits, self.under_way = self.under_way, {}
        if self._unannounced:
            self.group.engine.announce(self._unannounced)
            self._unannounced = {}
        for wait in waits.values():
            wait()
        return list(waits)

    def abandon(self, but: Container[Parameter] = ()) -> None:
        """Forgets the exchanges of a step that an exception has cut short."""
        self.under_way = {each: wait for each, wait in self.under_way.items() if each in but}
        self._low_rank.abandon()

    def keep(self, parameters: Iterable[Parameter]) -> None:
        """The results of their tentative exchanges have been applied."""
        self.group.engine.keep(self.group.full_name(each.name) for each in parameters)

    def extend(self, parameter: Parameter) -> None:
        """Its next exchange includes the last one's result, so both are kept or neither is."""
        self.group.engine.extend(self.group.full_name(parameter.name))

    def spec_of(self, parameter: Parameter) -> Spec:
        """Its settings are read once, at its first exchange or the first call of this."""
        return (self._declared.get(parameter) or self._declare(parameter)).spec

    def is_declared(self, parameter: Parameter) -> bool:
        return parameter in self._declared

    def redeclare(self, parameter: Parameter) -> None:
        """Reads its settings again. Raises if they have changed since it was first compressed."""
        self._declare(parameter)

    def check(self, parameter: Parameter, metadata: TensorMetadata, average: bool) -> None:
        """Raises what `gradient_ready` would, for a front end that sends all gradients or none."""
        name, spec, _ = self._declared.get(parameter) or self._declare(parameter)
        self.group.engine.check_sum(name, metadata, average, self._lr(parameter, spec))

    def sum_for(
        self,
        name: str,
        scaling: Scaling,
        lr: float | None = None,
        priority: int = 0,
        tentative: bool = False,
    ) -> SumFor:
        engine, (average, *scales) = self.group.engine, scaling

        def make(metadata: TensorMetadata) -> Sum:
            if name in self._unannounced:
                self._unannounced[name] = metadata
            return engine.sum(
                name, metadata, average, lr, priority, *scales, announce=False, tentative=tentative
            )

        return make

    def _is_factorized(self, name: str, metadata: TensorMetadata) -> bool:
        if name in self._unannounced:
            self._unannounced[name] = metadata
        return not self.group.engine.catalog.foreseen(name, metadata).info.has_kernel

    def _declare(self, parameter: Parameter) -> _Declared:
        name, spec = self.group.full_name(parameter.name), parameter.compression()
        self.group.engine.declare(name, spec, revise=True)
        rule = parameter.update_rule() if spec.mu is not None else None
        if rule and rule.momentum:
            parameter.give_up_momentum(rule.momentum)
        self._unannounced[name] = None
        self._declared[parameter] = declared = _Declared(name, spec, rule and rule.momentum)
        return declared

    def _lr(self, parameter: Parameter, spec: Spec) -> float | None:
        if not (rule := parameter.update_rule()):
            return None
        if spec.mu is not None:
            declared = self._declared[parameter]
            rule.check_momentum(declared.name, declared.momentum)
        lr = parameter.lr() if rule.follows_lr(spec.mu is not None) else None
        # A schedule's last steps can come out a rounding error below zero.
        return 0.0 if lr and -1e-12 < lr < 0 else lr
