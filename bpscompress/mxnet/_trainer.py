"""The Gluon trainer."""

import inspect
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._errors import ConfigError
from ..algorithms import Recipe
from ..frontend.options import HalfCast, NoCast, general_keys, positive
from ..frontend.process_sets import ProcessSet, global_process_set, group_for_training
from ..runtime.default import default_job
from . import _compat, _first_step, _freshness, _momentum, _replicas, _states
from ._compression import Compression
from ._gradients import Gradients
from ._import import mx
from ._local_steps import LocalTrainer
from ._optimizer import DistributedOptimizer
from ._types import GluonParameter, Optimizer


class DistributedTrainer(mx.gluon.Trainer):
    """A `gluon.Trainer` that averages gradients over all workers, with compression.

    Momentum in front of the codec is from Zheng, Huang and Kwok, "Communication-Efficient
    Distributed Blockwise Momentum SGD with Error-Feedback" (NeurIPS 2019).

    Args:
        params: A `ParameterDict`, or a dict or list of parameters.
        optimizer: An optimizer, or its name.
        optimizer_params: The arguments for an optimizer that is given by name.
        root_rank: The worker whose weights the first step gives to all.
        compression_params: The compression settings. A parameter's `byteps_*` attributes win.
        compression: Horovod's argument, where `Compression.fp16` means `values="float16"`.
        gradient_predivide_factor: Divides the gradients before the sum, and multiplies after it.
        prefix: Begins the names of this trainer's tensors.
        num_groups: Has no effect, since small gradients share messages anyway.
        process_set: The workers to average over. `root_rank` then counts among them.
        every: Takes local steps, and exchanges the changes in the weights once in so many steps, or
            as "auto" decides. The trainer then has `agreed()` and `finish()`.
        local_options: The further settings of `bpscompress.torch.LocalSteps`, as a dict.

    Example:
        >>> trainer = bps.DistributedTrainer(net.collect_params(), "sgd", compression_params="int4")
        >>> loss.backward()
        >>> trainer.step(batch_size)
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("every") is None and kwargs.get("local_options") is None:
            return super().__new__(cls)
        given = inspect.signature(DistributedTrainer.__init__).bind(None, *args, **kwargs).arguments
        used = "self", "params", "optimizer", "optimizer_params", "compression_params"
        if others := given.keys() - {*used, "every", "local_options"}:
            raise ConfigError(f"{min(others)} is for exchanging gradients, and not for local steps")
        return LocalTrainer(
            _distinct(given["params"]),
            given["optimizer"],
            given.get("optimizer_params"),
            given.get("compression_params"),
            Recipe.of(given.get("every"), given.get("local_options") or {}),
        )

    def __init__(
        self,
        params: Mapping[str, GluonParameter] | Iterable[GluonParameter],
        optimizer: Optimizer | str,
        optimizer_params: Mapping[str, object] | None = None,
        root_rank: Any = 0,
        compression_params: Any = None,
        *,
        compression: object = Compression.none,
        gradient_predivide_factor: float = 1.0,
        prefix: str | None = None,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
        every: int | str | None = None,
        local_options: Mapping[str, float] | None = None,
    ) -> None:
        self._job = job = default_job()
        if isinstance(root_rank, NoCast | HalfCast):  # Horovod has other arguments in these places
            compression, root_rank = root_rank, 0
            if isinstance(compression_params, int | float):
                gradient_predivide_factor, compression_params = compression_params, None
        self._group = group = group_for_training(process_set)
        self.root_rank = job.engine.checked_root(group.full_name("DistributedTrainer"), root_rank)
        settings = general_keys(compression_params, compression)
        predivide = positive("gradient_predivide_factor", gradient_predivide_factor)
        if isinstance(optimizer, DistributedOptimizer):
            warnings.warn(
                "DistributedTrainer exchanges by itself, so it unwraps the DistributedOptimizer",
                stacklevel=2,
            )
            settings, optimizer = optimizer._bps.settings | settings, optimizer._bps.optimizer
        given = _distinct(params)
        self._order = sorted(range(len(given)), key=lambda position: given[position].name)
        ordered = [given[position] for position in self._order]
        super().__init__(ordered, optimizer, dict(optimizer_params or {}), kvstore=None)
        _compat.do_without_kvstore(self, ordered)

        self._gradients = Gradients(
            job, group, ordered, self.optimizer, settings, predivide, prefix
        )
        self._device_updaters = [
            _momentum.Updater(self.optimizer, self._gradients.taken_momenta)
            for _ in ordered[0].list_ctx()
        ]
        _compat.replace_updaters(self, self._device_updaters)
        self._to_broadcast = set(ordered)
        self._resumes_seen = job.engine.resumes - self._gradients.reservation.inherited
        self._awaiting_update: list[int] | None = None  # what allreduce_grads() found fresh
        # This worker's weight in the coming average and in the last one. It is 1, unless some
        # workers computed their gradients from other weights than the root's.
        self._next_share = self._share = 1.0

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Exchanges the gradients, unless `allreduce_grads` has, and updates the weights.

        Args:
            batch_size: This worker's own.
            ignore_stale_grad: Lets a worker lack a gradient, for which it then sends zeros.
        """
        self._step(positive("batch_size", batch_size), ignore_stale_grad)

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """The same as `step`, under the name that Gluon gives it after `allreduce_grads`."""
        self._step(positive("batch_size", batch_size), ignore_stale_grad)

    def allreduce_grads(self) -> None:
        """Leaves the workers' average in each gradient, for `update` to divide and apply."""
        self._make_replicas_equal()
        gradients = self._gradients
        fresh = gradients.fresh_anywhere()
        if not fresh and self._awaiting_update:
            return
        # With no backward pass behind them, the gradients were written by hand.
        indices = fresh or gradients.trained()
        gradients.fix_settings(indices)
        weight = gradients.unit() / gradients.unit("first_batch")
        self._exchange(indices, weight, 1 / weight, tentative=True)
        gradients.watch_weights(indices)
        self._awaiting_update = fresh
        # So that update() can tell whether another backward pass followed.
        _freshness.mark(gradients.at(fresh), False)

    def save_states(self, fname: str) -> None:
        """Saves the optimizer's state, and this worker's residuals and momenta, to the file
        `fname`. One worker may call this alone."""
        own = self._gradients.save()
        super().save_states(fname)
        _states.append(fname, own)

    def load_states(self, fname: str) -> None:
        """Loads the file `fname`. From another worker's, this takes all but the residuals."""
        self._gradients.load(_states.appended(fname))
        super().load_states(fname)
        self._gradients.optimizer = self.optimizer

    def _step(self, batch: float, ignore_stale_grad: bool) -> None:
        self._make_replicas_equal()
        if (exchanged := self._awaiting_update) is not None:
            self._awaiting_update = None
            has_newer = any(map(_freshness.is_fresh, self._gradients.params))
            batches, newer = self._gradients.sum("update", batch * self._share, has_newer)
            if not newer:
                self._update_exchanged(exchanged, batches / self._group.size, ignore_stale_grad)
                return
        self._exchange_and_update(batch, ignore_stale_grad)

    def _exchange_and_update(self, batch: float, ignore_stale_grad: bool) -> None:
        gradients = self._gradients
        indices = gradients.fresh_anywhere() if ignore_stale_grad else gradients.trained()
        _freshness.check(gradients.at(indices))
        gradients.fix_settings(indices)
        mean_batch, halves = batch, any(np.dtype(p.dtype) == np.float16 for p in gradients.params)
        is_first = "first_batch" not in gradients.units
        if halves or is_first:
            mean_batch = gradients.sum("batch_size", batch)[0] / self._group.size
        # A mean gradient may be too small for float16, and a momentum too large. So there the
        # result keeps the range that backward gave it, and the optimizer does the dividing.
        magnify = mean_batch * (1 - gradients.largest_mu()) if halves else 1.0
        unit, may_skip = gradients.unit(), _compat.has_loss_scaler(self)
        self._exchange(indices, unit / batch, magnify / unit, tentative=may_skip)
        if self._apply(indices, magnify, 1.0, ignore_stale_grad) and is_first:
            gradients.set_units(gradients.units | {"first_batch": mean_batch})

    def _update_exchanged(self, indices: list[int], batch: float, ignore_stale_grad: bool) -> None:
        """`batch` is the workers' mean."""
        units, mu = self._gradients.units, self._gradients.largest_mu()
        if "first_batch" not in units:
            units["first_batch"] = units["unit"] = batch
        # The momentum went in before this batch's size was known. Divided by a short batch, it
        # would make a huge step, so it is divided by the sizes that it stands for.
        past = units.get("momentums_batch", units["first_batch"])
        units["momentums_batch"] = batch + mu * (past - batch)
        correction = batch / (batch + mu * (units["momentums_batch"] - batch))
        _freshness.mark(self._gradients.at(indices), True)
        if self._apply(indices, batch, correction, ignore_stale_grad):
            self._gradients.set_units(units)

    def _exchange(
        self, indices: Sequence[int], before: float, after: float, tentative: bool
    ) -> None:
        # AMP's loss scale stays out of the residuals, which keep their meaning as it changes.
        unscale = _compat.inverse_loss_scale(self)
        self._share, self._next_share = self._next_share, 1.0
        self._gradients.exchange(
            indices, before * unscale * self._share, after / unscale, tentative
        )

    def _apply(
        self, indices: Sequence[int], divisor: float, correction: float, ignore_stale_grad: bool
    ) -> bool:
        """Returns False if AMP's scaler skipped the step."""
        for updater in self._device_updaters:
            updater.correction = correction
        super().update(divisor, ignore_stale_grad)
        skipped = any(map(_freshness.is_fresh, self._gradients.at(indices)))
        self._gradients.conclude(indices, keep=not skipped)
        if skipped:  # or a later step would take them for new, if its backward pass left any out
            _freshness.mark(self._gradients.at(indices), False)
        return not skipped

    def _make_replicas_equal(self) -> None:
        """Broadcasts the parameters that any worker has initialised since the last call."""
        gradients, engine = self._gradients, self._job.engine
        if resumed := self._resumes_seen != engine.resumes:  # some workers may be new
            if gradients.reservation.passed_on:
                raise ConfigError(
                    "a trainer that was built after resume() has taken this one's place; "
                    "to use both, give that one a prefix"
                )
            engine.checked_root("DistributedTrainer", self.root_rank)
            self._resumes_seen, self._awaiting_update, self._next_share = engine.resumes, None, 1.0
            self._to_broadcast = set(gradients.params)
        if waiting := self._to_broadcast:
            share = _first_step.make_equal(
                gradients, self._device_updaters, self._order, waiting, self.root_rank, resumed
            )
            self._next_share = self._next_share if share is None else share
            self._to_broadcast = set(filter(_replicas.is_deferred, waiting))


def _distinct(params: object) -> list[GluonParameter]:
    """Each parameter once, however often it is shared."""
    if isinstance(params, Mapping | mx.gluon.ParameterDict):
        params = params.values()
    found = list(params) if isinstance(params, Iterable) else []
    if not found or not all(isinstance(param, mx.gluon.Parameter) for param in found):
        raise ConfigError(
            "params must be a ParameterDict, or a dict or list of Parameters, and not empty; "
            "pass net.collect_params()"
        )
    for param in found:
        if (stype := _compat.storage_type(param)) != "default":
            raise ConfigError(f"{param.name}: a {stype} parameter needs MXNet's kvstore")
    return list(dict.fromkeys(found))
