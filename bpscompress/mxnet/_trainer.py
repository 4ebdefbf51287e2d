"""The Gluon trainer."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakMethod

import numpy as np

from .._api import Handle
from .._errors import ConfigError
from .._front import succession
from .._front.options import general_keys, positive
from .._lifecycle import current
from .._log import listed, log
from ..compression.parse import Params
from ..compression.partition import Array
from ..compression.spec import Spec
from . import _engine, _momentum, _replicas
from ._compression import Compression
from ._import import mx
from ._optimizer import DistributedOptimizer
from ._replicas import Parameter


class DistributedTrainer(mx.gluon.Trainer):
    """A `gluon.Trainer` that averages gradients over all workers, with compression.

    A parameter's `byteps_*` attributes win over `compression_params`, key by key.
    """

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: Mapping[str, Any] | None = None,
        root_rank: int = 0,
        compression_params: Params = None,
        *,
        compression: Any = Compression.none,
        gradient_predivide_factor: float = 1.0,
        prefix: str | None = None,
        num_groups: int = 0,  # small gradients share messages without being told to
    ) -> None:
        self._job = job = current()
        self.root_rank = job.checked_root("DistributedTrainer", root_rank)
        self._keys = general_keys(compression_params, compression)
        self._predivide = positive("gradient_predivide_factor", gradient_predivide_factor)
        if isinstance(optimizer, DistributedOptimizer):
            warnings.warn(
                "DistributedTrainer exchanges by itself, so it unwraps the DistributedOptimizer",
                stacklevel=2,
            )
            self._keys = optimizer._own.keys | self._keys
            optimizer = optimizer._optimizer
        given = _distinct(params)
        self._order = sorted(range(len(given)), key=lambda place: given[place].name)
        super().__init__(
            [given[place] for place in self._order],
            optimizer,
            dict(optimizer_params or {}),
            kvstore=None,
        )
        self._kv_initialized = True
        for param in self._params:
            # Only a kvstore needs this link, and a job behind it would make the net uncopyable.
            param._trainer = None

        for index in self._trained():
            self._read_spec(index)  # fails before a number is used up
        identity = prefix, *(param.name for param in self._params)
        self._claim = succession.claim(job, identity, lambda: self._choose_names(prefix))
        self._label, self._names, self._value_names = self._claim.names
        self._specs: dict[int, Spec] = {}  # fixed at each parameter's first exchange
        self._declare(revise=self._claim.inherited)
        job.before_loading.append(WeakMethod(self._declare))

        self._moved: dict[int, float] = {}  # the momenta that went in front of the codec
        self._momentum = _momentum.sgd_momentum(self._optimizer)
        self._updaters = [_momentum.Updater(self._optimizer, self._moved) for _ in self._contexts]
        self._resumes = job.resumes - self._claim.inherited  # those that it has caught up with
        self._states_loaded = False
        self._awaiting_update: list[int] | None = None  # what allreduce_grads() found fresh
        self._warned: set[str] = set()

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Exchanges the gradients and updates. `batch_size` is this worker's own."""
        batch = positive("batch_size", batch_size)
        if self._awaiting_update and not any(map(self._is_fresh, self._trained())):
            self.update(batch, ignore_stale_grad)
            return
        self._forget_exchange()
        self._init_params()
        units = self._units()
        indices = self._fresh_anywhere() if ignore_stale_grad else self._all_fresh()
        halves = any(np.dtype(param.dtype) == np.float16 for param in self._params)
        mean_batch = self._mean_batch(batch) if halves or "first_batch" not in units else batch
        units.setdefault("first_batch", mean_batch)
        self._adopt(indices)
        # A mean gradient may be too small for float16, and a momentum too large. So there the
        # result keeps the range that backward gave it, and the optimizer does the dividing.
        magnify = mean_batch * (1 - self._largest_mu()) if halves else 1.0
        self._exchange(indices, units["unit"] / batch, magnify / units["unit"])
        self._apply(self._scale / magnify, 1.0, ignore_stale_grad)

    def _allreduce_grads(self) -> None:
        """Leaves the workers' average in each gradient, for `update` to divide and apply."""
        if self._resumes != self._job.resumes:
            self._init_params()
        fresh = self._fresh_anywhere()
        if not fresh and self._awaiting_update:
            return
        self._forget_exchange()
        weight = self._units()["unit"] / self._units().get("first_batch", 1)
        # With no backward pass behind them, the gradients were written by hand.
        indices = fresh or self._trained()
        self._adopt(indices)
        self._exchange(indices, weight, 1 / weight)
        self._awaiting_update = fresh
        self._mark(fresh, False)  # so that step() can tell whether another backward pass followed

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Applies the gradients that `allreduce_grads` has exchanged."""
        batch = positive("batch_size", batch_size)
        correction = 1.0
        if self._awaiting_update is None:
            self._warn_once(
                "update() without allreduce_grads() applies this worker's own gradients, and the "
                "replicas drift apart; call step()"
            )
        else:
            batch, units = self._mean_batch(batch), self._units()
            if "first_batch" not in units:
                units["first_batch"] = units["unit"] = batch
            # The momentum went in before this batch's size was known. Divided by a short batch,
            # it would make a huge step, so it is divided by the sizes that it stands for.
            mu, past = self._largest_mu(), units.get("momentums_batch", units["first_batch"])
            units["momentums_batch"] = batch + mu * (past - batch)
            correction = batch / (batch + mu * (units["momentums_batch"] - batch))
            self._mark(self._awaiting_update, True)
            self._awaiting_update = None
        self._apply(self._scale / batch, correction, ignore_stale_grad)

    def save_states(self, fname: str) -> None:
        """Saves the optimizer's state. One worker may call this alone."""
        with self._without_broadcast():
            super().save_states(fname)

    def load_states(self, fname: str) -> None:
        with self._without_broadcast():
            super().load_states(fname)
        self._states_loaded = True

    def _units(self) -> dict[str, float]:
        """Residuals and momenta need one unit, whether step() or allreduce_grads() feeds them, and
        the latter does not know the batch size. The exchange carries `unit` times the mean
        gradient. `momentums_batch` is the batch sizes behind the momentum, weighted as it is."""
        return self._job.notes.setdefault(self._label, {"unit": 1.0})

    def _declare(self, revise: bool = True) -> None:
        """What is known so far of the parameters that have not been exchanged."""
        for index in self._trained():
            if index not in self._specs and not self._claim.passed_on:
                size = math.prod(max(length, 0) for length in self._params[index].shape or [0])
                self._job.declare(
                    self._names[index], self._read_spec(index), revise=revise, size=size
                )

    def _init_params(self) -> None:
        """Broadcasts the parameters that any worker has initialised since the last call."""
        job, root = self._job, self.root_rank
        if resumed := self._resumes != job.resumes:  # some workers may be new
            if self._claim.passed_on:
                raise ConfigError(
                    "a trainer that was built after resume() has taken this one's place; "
                    "to use both, give that one a prefix"
                )
            job.checked_root("DistributedTrainer", root)
            self._resumes, self._awaiting_update = self._job.resumes, None
            self._params_to_init: list[Parameter] = list(self._params)
        if not self._params_to_init:
            return
        waiting = set(self._params_to_init)
        named = {n: p for n, p in zip(self._value_names, self._params, strict=True) if p in waiting}
        own = [param.name for param in self._params]
        updates = self._optimizer.num_update - self._optimizer.begin_num_update
        updates += self._claim.inherited  # its parameters have been trained, if not by it
        message = self._label, self._names, own, self._order, resumed, updates
        # Under one name, so that workers who come with different trainers find out.
        everyone = job.gather_objects((message, _replicas.known_shapes(named)), "trainer/shapes()")
        for rank, ((label, names, theirs, order, *_), _) in enumerate(everyone):
            if label != self._label:
                job.fail(
                    f"is at trainer {self._label!r}, and worker {rank} at trainer {label!r}. Make "
                    "and use trainers in the same order on all workers, or give each a prefix"
                )
            # The first trainer goes by place, so other names will do if they sort the same way.
            if names != self._names or (theirs != own and order != self._order):
                self._job.fail(
                    f"and worker {rank} disagree on their trainers' parameters: only one of them "
                    f"has {listed(sorted(set(theirs) ^ set(own)), 4)}. Give each block a prefix "
                    "if the workers do not all build the same ones"
                )
        if any(resumed for (*_, resumed, _), _ in everyone):
            counts = [updates for (*_, updates), _ in everyone]
            if not counts[root] and any(counts):
                root = counts.index(max(counts))
                if job.place.rank == root:
                    log.info("the root is new, so training goes on from worker %d's replica", root)
            if counts[root] and not updates:  # its gradients are those of untrained weights
                for param in (p for p in self._params if not p._deferred_init):
                    param.zero_grad()
            _replicas.broadcast_optimizer(job, f"{self._label}/optimizer()", self._updaters, root)
        ready = _replicas.catch_up(named, [shapes for _, shapes in everyone])
        _replicas.broadcast_values(job, ready, root)
        self._params_to_init = [p for p in named.values() if p._deferred_init]

    def _apply(self, rescale: float, correction: float, ignore_stale_grad: bool) -> None:
        self._optimizer.rescale_grad = rescale
        for updater in self._updaters:
            updater.correction = correction
        self._update(ignore_stale_grad)

    def _forget_exchange(self) -> None:
        specs = [self._specs[index] for index in self._awaiting_update or ()]
        if any(spec.ef or spec.mu is not None for spec in specs):
            self._warn_once(
                "allreduce_grads() had no update(), but its gradients stay in the momentum and the "
                "residual unless they were NaN or Inf; decide to skip a batch before exchanging it"
            )
        self._awaiting_update = None

    def _largest_mu(self) -> float:
        return max(self._moved.values(), default=0.0)

    def _exchange(self, indices: Sequence[int], before: float, after: float) -> None:
        """Leaves `after` times the workers' mean of `before` times the gradient."""
        job = self._job
        job.check()
        self._claim.check_loaded_together(job, self._states_loaded, self._specs.values())
        self._states_loaded = False
        grads = [self._params[index].list_grad() for index in indices]
        names = [self._names[index] for index in indices]
        forms = [_engine.form_of(name, each[0]) for name, each in zip(names, grads, strict=True)]
        if self._moved:
            _momentum.check_momentum_unchanged(self._optimizer, self._momentum)
        rates = _momentum.next_rates(self._optimizer, indices, [self._specs[i] for i in indices])

        # AMP's loss scale stays out of the residuals, which keep their meaning as it changes.
        unscale = (
            self._scale / getattr(self, "_amp_original_scale", self._scale) if self._scale else 1
        )
        prescale = before * unscale / (job.place.size * self._predivide)
        postscale = after * self._predivide / unscale
        work = []
        for index, name, form, rate, each in zip(indices, names, forms, rates, grads, strict=True):
            operation = job.sum(
                name, form, False, rate, -index, prescale, postscale, announce=False
            )
            work.append((operation, each[0], form))
        for first, *others in grads:
            for other in others:
                first += other.as_in_context(first.context)
        _engine.run(job, work[::-1])
        for each in grads:
            _replicas.copy_first(each)

    def _adopt(self, indices: Sequence[int]) -> None:
        """Reads the settings again: a parameter may have been frozen, or given attributes since."""
        if not self._moved:
            self._momentum = _momentum.sgd_momentum(self._optimizer)
        forms = {}
        for index in (index for index in indices if index not in self._specs):
            name, spec = self._names[index], self._read_spec(index)
            self._job.declare(name, spec, revise=True)
            forms[name] = _engine.form_of(name, self._params[index].list_grad()[0])
            self._specs[index] = spec
            if spec.mu is not None:
                self._moved[index] = spec.mu
        if forms:
            self._job.announce(forms)

    def _read_spec(self, index: int) -> Spec:
        param = self._params[index]
        return _momentum.spec_for(param.name, param, self._keys, self._optimizer)

    def _choose_names(self, prefix: str | None) -> tuple[str, list[str], list[str]]:
        """This trainer's label, and the names of its gradients and of its parameters' values."""
        if prefix:
            repeat = self._job.next_number(f"prefix {prefix}")
            label = f"{prefix}#{repeat}" if repeat else prefix
        else:
            label = str(self._job.next_number("wrapper"))
            if self._job.next_number("trainer") == 0:
                indices = range(len(self._params))
                return (
                    label,
                    [f"gradient_{i}" for i in indices],
                    [f"parameter_{i}" for i in indices],
                )
        uses = Counter(param.name for param in self._params)
        names = [
            f"{label}/{param.name}" + (f"#{index}" if uses[param.name] > 1 else "")
            for index, param in enumerate(self._params)
        ]
        return label, names, [f"{name}/value" for name in names]

    def _trained(self) -> list[int]:
        return [index for index, param in enumerate(self._params) if param.grad_req != "null"]

    def _is_fresh(self, index: int) -> bool:
        param = self._params[index]
        return not param._deferred_init and any(value._fresh_grad for value in param.list_data())

    def _mark(self, indices: Sequence[int], fresh: bool) -> None:
        for index in indices:
            for value in self._params[index].list_data():
                value._fresh_grad = fresh

    def _all_fresh(self) -> list[int]:
        indices = self._trained()
        for param in (self._params[index] for index in indices):
            if not all(value._fresh_grad for value in param.list_data()):
                raise UserWarning(  # as Gluon does, but before anything is sent
                    f"Gradient of Parameter `{param.name}` has not been updated by backward since "
                    "the last step. If the model skips it on purpose, pass ignore_stale_grad=True "
                    "on every worker"
                )
        return indices

    def _fresh_anywhere(self) -> list[int]:
        """The gradients that some worker has computed. The others contribute zeros to them."""
        fresh = [p.grad_req != "null" and self._is_fresh(i) for i, p in enumerate(self._params)]
        indices = np.flatnonzero(self._sum("fresh", np.array(fresh, np.float32))).tolist()
        for param in (self._params[index] for index in indices):
            for value, grad in zip(param.list_data(), param.list_grad(), strict=True):
                if not value._fresh_grad:
                    grad[:] = 0
        self._mark(indices, True)
        return list(indices)

    def _mean_batch(self, batch: float) -> float:
        return float(self._sum("batch_size", np.array(batch))) / self._job.place.size

    def _sum(self, what: str, array: Array) -> Array:
        name, form = f"{self._label}/{what}()", (array.dtype, array.shape)
        operation = self._job.sum(name, form, False, priority=1, announce=False)
        return Handle(self._job, operation, array).wait()

    @contextmanager
    def _without_broadcast(self) -> Iterator[None]:
        waiting, self._params_to_init = self._params_to_init, []
        try:
            yield
        finally:
            self._params_to_init = waiting

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(text, stacklevel=3)


def _distinct(params: Any) -> list[Parameter]:
    """Each parameter once, however often it is shared."""
    if isinstance(params, Mapping | mx.gluon.ParameterDict):
        params = params.values()
    found = list(params) if hasattr(params, "__iter__") else []
    if not found or not all(isinstance(param, mx.gluon.Parameter) for param in found):
        raise ConfigError(
            "params must be a ParameterDict, or a dict or list of Parameters, and not empty; "
            "pass net.collect_params()"
        )
    for param in found:
        if param._stype != "default":
            raise ConfigError(f"{param.name}: a {param._stype} parameter needs MXNet's kvstore")
    return list(dict.fromkeys(found))
