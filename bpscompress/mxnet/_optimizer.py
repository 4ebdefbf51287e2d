"""The wrapper for the Module API, which exchanges inside the optimizer's update."""

import copy
import weakref
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, TypedDict

import numpy as np

from .._errors import ConfigError
from ..algorithms import GradientAveraging, Scaling
from ..compression.parse import Params
from ..frontend import reservations
from ..frontend.options import general_keys, positive
from ..frontend.process_sets import ProcessSet, global_process_set, group_for_training, with_ranks
from ..runtime.default import default_job
from ..runtime.job import Job
from . import _compat, _momentum
from ._import import mx
from ._parameter import MxParameter, MxTensor, prepare_step
from ._types import Index, NDArray, Optimizer

_SAVED_VERSION = 2


class _Arguments(TypedDict):
    version: int
    optimizer: Optimizer
    keys: dict[str, object]
    predivide: float


class _Pickled(_Arguments, total=False):
    """Saved states hold this, so it is plain data. Version 1 has only the arguments."""

    worker_state: bytes | None
    indices: list[Index]
    ranks: list[int] | None  # of its process set


class DistributedOptimizer(mx.optimizer.Optimizer):
    """Averages each gradient over all workers before `optimizer` applies it.

    Its methods and attributes are those of `optimizer`. With Gluon, prefer `DistributedTrainer`.

    Args:
        optimizer: The MXNet optimizer to wrap.
        gradient_predivide_factor: Divides the gradients before the sum, and multiplies after it.
        num_groups: Has no effect.
        process_set: The workers to average over.
        compression_params: The compression settings.

    Example:
        >>> optimizer = bps.DistributedOptimizer(mx.optimizer.SGD(), compression_params="int4")
        >>> module.init_optimizer(kvstore=None, optimizer=optimizer)
    """

    __module__ = "bpscompress.mxnet"  # the name under which pickle stores it
    _bps: "_Exchange"

    def __init__(
        self,
        optimizer: Optimizer,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
        *,
        compression_params: Params = None,
    ) -> None:
        if not isinstance(optimizer, mx.optimizer.Optimizer) or isinstance(optimizer, type(self)):
            raise ConfigError(f"expected an mxnet Optimizer that is not wrapped, not {optimizer!r}")
        settings, rule = general_keys(compression_params), _momentum.update_rule(optimizer)
        MxParameter("compression_params", None, settings, rule).compression()  # fails now if bad
        predivide = positive("gradient_predivide_factor", gradient_predivide_factor)
        ranks = None if process_set is global_process_set else process_set.ranks
        self.__dict__["_bps"] = _Exchange(optimizer, settings, predivide, ranks)

    def __getattr__(self, name: str) -> object:
        if name == "_bps":
            raise AttributeError(name)
        return getattr(self._bps.optimizer, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._bps.optimizer, name, value)

    def __getstate__(self) -> _Pickled:
        exchange = self._bps
        state, indices = exchange.save()
        return _Pickled(
            version=_SAVED_VERSION,
            optimizer=exchange.optimizer,
            keys=exchange.settings,
            predivide=exchange.predivide,
            worker_state=state,
            indices=indices,
            ranks=exchange.ranks,
        )

    def __setstate__(self, state: _Pickled) -> None:
        if state["version"] > _SAVED_VERSION:
            raise ConfigError(
                f"this release cannot read a saved optimizer of format {state['version']}"
            )
        self.__dict__["_bps"] = _Exchange(
            state["optimizer"], state["keys"], state["predivide"], state.get("ranks")
        )
        self._bps.unpickled = state.get("worker_state"), state.get("indices", [])

    def __deepcopy__(self, memo: dict[int, object]) -> "DistributedOptimizer":
        """A copy is another optimizer, with names of its own and no compression state."""
        twin = memo[id(self)] = object.__new__(type(self))
        optimizer, settings = copy.deepcopy((self._bps.optimizer, self._bps.settings), memo)
        twin.__dict__["_bps"] = _Exchange(optimizer, settings, self._bps.predivide, self._bps.ranks)
        return twin

    def create_state(self, index: Index, weight: NDArray) -> object:
        return self._bps.optimizer.create_state(index, weight)

    def create_state_multi_precision(self, index: Index, weight: NDArray) -> object:
        return self._bps.optimizer.create_state_multi_precision(index, weight)

    def update(self, index: Index, weight: NDArray, grad: NDArray, state: object) -> None:
        self._bps.run(self._bps.optimizer.update, index, weight, grad, state)

    def update_multi_precision(
        self, index: Index, weight: NDArray, grad: NDArray, state: object
    ) -> None:
        self._bps.run(self._bps.optimizer.update_multi_precision, index, weight, grad, state)


class _Exchange:
    """The wrapper's state and work. They are apart from it, since it passes on all attributes."""

    def __init__(
        self,
        optimizer: Optimizer,
        settings: dict[str, object],
        predivide: float,
        ranks: list[int] | None,
    ) -> None:
        self.ranks = ranks
        self.optimizer, self.settings, self.predivide = optimizer, settings, predivide
        # What `save` had returned, until the first exchange loads it.
        self.unpickled: tuple[bytes | None, list[Index]] | None = None
        self._averaging: GradientAveraging | None = None  # in the job of the last exchange
        self._reservation: reservations.Reservation | None = None
        self._parameters: dict[Index, MxParameter] = {}

    def save(self) -> tuple[bytes | None, list[Index]]:
        """This worker's compression state, and the parameters that it is for."""
        if self.unpickled or not self._averaging:
            return self.unpickled or (None, [])
        saved = self._averaging.group.registry.save(self._names_by_index(self._parameters))
        return None if saved is None else saved.tobytes(), list(self._parameters)

    def run(self, update: Callable[..., None], *arguments: Any) -> None:
        """The arguments are an index, a weight, a gradient and a state, or a list of each."""
        several, optimizer = isinstance(arguments[0], list | tuple), self.optimizer
        indices, weights, grads, states = arguments if several else ([each] for each in arguments)
        job = default_job()
        self._refuse_a_loss_scaler(job, indices[0])
        averaging, parameters = self._averaging_in(job), [*map(self._parameter, indices)]
        gradients = [MxTensor(x.name, [grad]) for x, grad in zip(parameters, grads, strict=True)]
        by_index = dict(zip(indices, parameters, strict=True))
        prepare_step(averaging, optimizer, by_index, gradients, average=True)
        specs, rescales = [*map(averaging.spec_of, parameters)], []
        for i, spec in enumerate(specs):
            # State must be in the units of the update, since rescale_grad follows the batch size.
            unit = (optimizer.rescale_grad or 1) if spec.ef or spec.mu is not None else 1
            # The sum of a momentum's gradients may not fit float16, but their mean does.
            shrink = 1 - (spec.mu or 0) if np.dtype(grads[i].dtype).itemsize == 2 else 1
            scaling = Scaling(True, unit / self.predivide, self.predivide * shrink / unit)
            priority = -indices[i] if isinstance(indices[i], int) else 0
            averaging.gradient_ready(parameters[i], gradients[i], scaling, priority=priority)
            rescales.append(optimizer.rescale_grad / shrink)
        averaging.wait()

        if several and optimizer.aggregate_num and all(spec.mu is None for spec in specs):
            update(*arguments)
            return
        for i, spec in enumerate(specs):
            each = indices[i], weights[i], grads[i], states[i]
            if spec.mu is None:
                update(*each)
            else:
                _momentum.update_without_momentum(optimizer, *each, spec.mu, rescales[i])

    def _averaging_in(self, job: Job) -> GradientAveraging:
        group = job if self.ranks is None else group_for_training(with_ranks(self.ranks))
        if self._averaging is None or self._averaging.group is not group:
            averaging, rule = GradientAveraging(group, ""), _momentum.update_rule(self.optimizer)
            # All are declared at once, so that one line of the log can describe them.
            for index in self.optimizer.param_dict or self.optimizer.idx2name:
                self._parameter(index).rule = rule
                averaging.spec_of(self._parameter(index))
            self._averaging = averaging
        if self.unpickled:  # only now has a trainer told it the parameters, and so the names
            state, indices = self.unpickled
            names = self._names_by_index([*self._parameters, *indices])
            job.registry.load(names, np.frombuffer(state, np.uint8) if state else None)
            self.unpickled = None
        return self._averaging

    def _names_by_index(self, indices: Iterable[Index]) -> dict[str, str]:
        assert self._averaging is not None
        full_name = self._averaging.group.full_name
        return {str(index): full_name(self._parameter(index).name) for index in indices}

    def _parameter(self, index: Index) -> MxParameter:
        if index not in self._parameters:
            optimizer = self.optimizer
            if self._reservation is None:
                job, params = default_job(), tuple(map(weakref.ref, optimizer.param_dict.values()))
                identity: Hashable = params or tuple(optimizer.idx2name.values())
                number = partial(job.engine.next_number, "wrapper")
                restored = bool(self.unpickled and params)
                self._reservation = reservations.reserve(job, identity, number, restored)
            param = optimizer.param_dict.get(index)
            label = str(param.name if param else optimizer.idx2name.get(index, index))
            name = f"{self._reservation.names}/{label}"
            if any(name == taken.name for taken in self._parameters.values()):
                name += f"#{index}"  # a module lists a parameter once for each device
            rule = _momentum.update_rule(optimizer)
            self._parameters[index] = MxParameter(name, param, self.settings, rule, label)
        return self._parameters[index]

    def _refuse_a_loss_scaler(self, job: Job, index: Index) -> None:
        """Gluon's own trainer looks for an overflow before it calls the optimizer."""
        param = self.optimizer.param_dict.get(index)
        if job.size > 1 and param and _compat.has_loss_scaler(_compat.trainer_of(param)):
            raise ConfigError(
                "under AMP, a gluon.Trainer with a DistributedOptimizer would skip steps on one "
                "worker alone; use bps.DistributedTrainer(params, optimizer) in place of both"
            )
