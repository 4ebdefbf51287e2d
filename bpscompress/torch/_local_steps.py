"""`LocalSteps`: each worker runs its own optimizer, and sends the changes in its weights."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import TracebackType

from .. import algorithms
from .._errors import ConfigError
from ..algorithms import Recipe
from ..compression.parse import Params
from ..frontend.local import LocalRun, settings_for_changes
from ..runtime.default import default_job, init
from ..runtime.group import Group
from ..runtime.job import Job
from . import _compat
from ._groups import AnyGroup, check_shards, group_of
from ._import import DDP, Optimizer, Tensor, torch, uncompiled
from ._moments import drop_mixed_momenta
from ._optimizer_parcels import TorchOptimizers
from ._owners import any_exchanged
from ._packing import KEY, Packed, pack, packed_in, unpack
from ._parameters import OptimizerView, TorchParameter, check_optimizer, find_groups, params_of
from ._rates import ScaledRates, has_rates
from ._sharding import reshard
from ._space import space_for
from ._tensors import TorchTensor

# The hooks on a model and on `GradScaler` are plain functions that look here, so that the model can
# still be copied and pickled.
_running: "weakref.WeakSet[LocalSteps]" = weakref.WeakSet()


class LocalSteps:
    """Trains a model on all workers with a hundredth of the bytes, around an unchanged loop.

    Each worker runs its own optimizer, and the workers exchange the compressed changes in their
    weights while they go on computing. Entering joins the job and gives every worker rank 0's
    weights. Leaving exchanges what is left, so that all workers hold the same weights.

    The method follows Douillard et al., "DiLoCo" (arXiv:2311.08105) and "Streaming DiLoCo"
    (arXiv:2501.18512), and Sarfi et al., "SparseLoCo" (arXiv:2508.15706).

    Args:
        model: The model. If it is in DDP, DDP's own exchange is switched off meanwhile.
        optimizer: A plain optimizer, or a list of them.
        every: The number of steps in a round, in which each weight is exchanged once. The default
            is 1. "auto" chooses the fewest with which the workers hardly wait for the link. With a
            time, such as "30s", each worker takes the steps that it can, and is weighted by them.
        compression_params: The codec for the changes, in place of the default.
        outer_lr: Applies the average change with Nesterov's SGD at this learning rate, in place of
            the default outer optimizer.
        outer_momentum: That SGD's momentum.
        delay: The number of steps from sending a change to applying its result, up to `every`.
        fragments: The number of parts of the model, which are sent at different steps of a round.
        mix: When a result is applied, the weights become this share of the worker's own, plus the
            rest of the agreed ones. By default a worker keeps all of its change that was not sent.
        residual_decay: Keeps what the codec drops in a buffer, which is multiplied by this in each
            round. By default it stays in the worker's weights.
        offload: Whether a model on a GPU keeps the two copies of its weights on the host, which is
            much slower. By default it does if they would take over a quarter of the GPU's memory.
        group: The workers that train this model together, if not all: a process group, or a
            dimension of a `DeviceMesh`. Under FSDP2 these are the ranks that hold the same shard.

    Example:
        >>> with bps.LocalSteps(model, optimizer) as sync:
        ...     for batch in loader:
        ...         optimizer.zero_grad()
        ...         model(batch).loss.backward()
        ...         optimizer.step()
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizer | Iterable[Optimizer],
        every: int | str | None = None,
        compression_params: Params = None,
        *,
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        delay: int | None = None,
        fragments: int | None = None,
        mix: float | None = None,
        residual_decay: float | None = None,
        offload: bool | None = None,
        group: AnyGroup = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise ConfigError(f"expected a torch.nn.Module, not {type(model).__name__}")
        optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        for each in optimizers or [optimizer]:
            check_optimizer(each)
        self._model, self._optimizers = model, list[Optimizer](dict.fromkeys(optimizers))  # type: ignore[arg-type]
        self._recipe = Recipe(
            every, outer_lr, outer_momentum, delay, fragments, mix, residual_decay
        )
        self._settings = settings_for_changes(compression_params)
        if offload not in (None, False, True):
            raise ConfigError(f"offload must be True, False or None, not {offload!r}")
        self._offload, self._given_group = offload, group
        self._run: LocalRun | None = None
        self._hooks: ExitStack | None = None
        self._parameters: dict[Tensor, TorchParameter] = {}
        self._to_load: object = None
        self._steps_before = 0

    @property
    def step(self) -> int:
        """The number of steps taken, with any that a loss scaler skipped. A worker that joins a
        running job, or that is slower in rounds of a fixed time, takes over the job's count."""
        return self._run.step if self._run else self._steps_before

    @property
    def every(self) -> int:
        """The number of steps in a round. Under "auto" it changes as the job runs."""
        return self._run.every if self._run else self._recipe.first_every

    @property
    def waited(self) -> float:
        """The seconds for which this worker's steps have waited for other workers or the link."""
        return self._run.waited if self._run else 0.0

    @property
    def _group(self) -> Group:
        return (
            self._run.group if self._hooks and self._run else group_of(_joined(), self._given_group)
        )

    @uncompiled
    def __enter__(self) -> "LocalSteps":
        params = [param for each in self._optimizers for param in params_of(each)]
        if any(param in other._parameters for other in _running for param in params):
            raise ConfigError("these parameters are inside a LocalSteps already")
        if any_exchanged(params, by_hooks_too=True):
            raise ConfigError(
                "a DistributedOptimizer or a HookState exchanges this model's gradients in every "
                "step, which LocalSteps would not stop. Use a plain optimizer, and no hook"
            )
        with ExitStack() as hooks:
            for ddp in _ddp_models_of(params, self._group):
                hooks.enter_context(ddp.no_sync())
                hooks.enter_context(ddp.register_forward_pre_hook(_keep_ddp_local))
            self._start()
            self._register(hooks)
            self._hooks = hooks.pop_all()
        return self

    @uncompiled
    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        assert self._hooks is not None
        assert self._run is not None
        hooks, self._hooks = self._hooks, None
        hooks.close()
        reshard(self._model)
        # After an exception the others may never come. The state can still be saved.
        if error is None:
            self._run.finish()
        else:
            self._run.abandon()

    @contextmanager
    def agreed(self) -> Iterator[None]:
        """Lends the model the weights that all workers agree on, for evaluating and saving.

        It waits for no other worker, so one may call it alone. Afterwards the model has this
        worker's own weights again.

        Example:
            >>> if bps.rank() == 0:
            ...     with sync.agreed():
            ...         torch.save(model.state_dict(), "model.pt")
        """
        reshard(self._model)
        with self._run.agreed() if self._run else ExitStack():
            try:
                yield
            finally:
                reshard(self._model)

    @uncompiled
    def state_dict(self) -> dict[str, int | Packed]:
        """A copy of this worker's state, with its own weights and its optimizer's own moments.

        Example:
            >>> torch.save(sync.state_dict(), f"sync{bps.rank()}.pt")
        """
        if self._run is None:  # `torch.distributed.checkpoint` asks for the keys before it loads
            place = _joined().rank, self._group
            return {"step": self.step, KEY: pack(unpack(self._to_load, *place), *place)}
        return {"step": self.step, KEY: pack(self._run.save(), self._run.job.rank, self._run.group)}

    @uncompiled
    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """Takes what `state_dict` gave, before or inside the block. All workers call this.

        Example:
            >>> sync.load_state_dict(torch.load(f"sync{bps.rank()}.pt"))
        """
        packed, step = packed_in(state_dict, "LocalSteps"), state_dict.get("step")
        if not isinstance(step, int):
            raise ConfigError("expected what LocalSteps.state_dict() returned")
        unpack(packed, None)
        if self._run and self._hooks:
            self._run.load(unpack(packed, self._run.job.rank, self._run.group), step)
        else:
            self._run, self._to_load, self._steps_before = None, packed, step

    def _start(self) -> None:
        model, job, step = _unwrapped(self._model), _joined(), self.step
        reshard(model)
        for optimizer in self._optimizers:
            drop_mixed_momenta(optimizer)
        check_shards(group := self._group, model.named_parameters())
        run = LocalRun(job, self._recipe, all(map(has_rates, self._optimizers)), group)
        self._parameters = {}
        self._names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
        self._views = [OptimizerView(weakref.ref(x), self._settings) for x in self._optimizers]
        trained = [self._new_parameters(index) for index in range(len(self._optimizers))]
        stored = model.state_dict(keep_vars=True).keys()
        buffers = [_Buffer(model, name) for name, _ in model.named_buffers() if name in stored]
        view = self._views[0]
        frozen = (TorchParameter(x, p, view) for p, x in self._names.items())
        others = [each for each in frozen if each.tensor not in self._parameters]
        if self._to_load is not None:
            run.load(unpack(self._to_load, job.rank, group), step)
        self._passed_on = None
        if job.engine.formations:
            self._passed_on = TorchOptimizers(self._optimizers, job.engine)
        space = space_for([*self._parameters], self._offload)
        run.start(trained, buffers, others, step, space, self._passed_on)
        self._run, self._to_load = run, None
        job.registry.before_loading.add(self._reshard)

    def _reshard(self) -> None:
        reshard(self._model)

    def _register(self, hooks: ExitStack) -> None:
        _running.add(self)
        hooks.callback(_running.discard, self)
        _compat.wrap_scaler_step(_around_scaler_step)
        self._has_stepped = [False] * len(self._optimizers)
        self._rates = [ScaledRates(each) for each in self._optimizers]
        for index, each in enumerate(self._optimizers):
            hooks.callback(self._rates[index].restore)
            hooks.enter_context(each.register_step_pre_hook(partial(self._before_step, index)))
            hooks.enter_context(each.register_step_post_hook(partial(self._after_step, index)))
            restore = each.register_step_post_hook(self._rates[index].restore)
            hooks.enter_context(_compat.run_first(restore))  # another may step a scheduler
            hooks.enter_context(each.register_load_state_dict_post_hook(_after_load))
        model = _unwrapped(self._model)
        hooks.enter_context(model.register_load_state_dict_post_hook(_after_load))
        for module in self._model.modules():
            if module is model or next(module.parameters(recurse=False), None) is not None:
                hooks.enter_context(module.register_load_state_dict_pre_hook(_before_load))

    def _new_parameters(self, index: int) -> list[TorchParameter]:
        """Those that the optimizer trains and that are not exchanged yet, under their own names."""
        found = {}
        for position, param in enumerate(params_of(optimizer := self._optimizers[index])):
            if param.requires_grad and param not in self._parameters:
                name = self._names.get(param, f"parameter({position})")
                found[param] = TorchParameter(name, param, self._views[index])
        find_groups(optimizer, found)
        self._parameters |= found
        return list(found.values())

    @uncompiled
    def _before_step(self, index: int, optimizer: Optimizer, *_: object) -> None:
        assert self._run is not None
        self._is_dummy_step = _compat.in_dummy_step(optimizer)
        if not self._is_dummy_step:
            if self._passed_on:
                self._passed_on.before_step()
            self._run.before_step(index, self._new_parameters(index))
            self._rates[index].scale(self._run.inner_rate(index))

    @uncompiled
    def _after_step(self, index: int, *_: object) -> None:
        assert self._run is not None
        self._rates[index].restore()
        if not self._is_dummy_step:
            self._has_stepped[index] = True
            self._run.after_step(index)


class _Buffer(algorithms.Parameter):
    """Found by its name each time, since a module may replace the tensor."""

    def __init__(self, model: torch.nn.Module, name: str) -> None:
        path, _, self._attribute = name.rpartition(".")
        self.name, self._module = name, model.get_submodule(path)

    def weights(self) -> TorchTensor:
        return TorchTensor(self.name, getattr(self._module, self._attribute))

    def gradient(self) -> TorchTensor:
        raise ConfigError(f"{self.name} is a buffer, and has no gradient")


def _joined() -> Job:
    init()
    return default_job()


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """So that the names in a checkpoint are the same with DDP or `torch.compile` and without."""
    if (inner := _compat.module_that_was_compiled(model)) is not None:
        return _unwrapped(inner)
    return _unwrapped(model.module) if isinstance(model, DDP) else model


def _ddp_models_of(params: list[Tensor], group: Group) -> list[DDP]:
    """Those that would exchange with other members. One within an island goes on as it is."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    own = set(params)
    found = [x for x in _compat.instances_of(DDP) if not own.isdisjoint(x.parameters())]
    if group.size < group.engine.size:
        ranks = {x: torch.distributed.get_process_group_ranks(x.process_group) for x in found}
        found = [each for each in found if len({*ranks[each]} & {*group.ranks}) > 1]
    if any(each.static_graph for each in found):
        raise ConfigError(
            "DDP with static_graph=True exchanges gradients even under no_sync(). LocalSteps needs "
            "no DDP, so leave it out"
        )
    return found


def _runs_of(owner: torch.nn.Module | Optimizer) -> Iterator[LocalRun]:
    params = params_of(owner) if isinstance(owner, Optimizer) else [*owner.parameters()]
    for each in _running:
        if each._run and any(param in each._parameters for param in params):
            yield each._run


def _keep_ddp_local(ddp: torch.nn.Module, *_: object) -> None:
    """Some scripts set the first flag themselves, and `no_sync()` leaves the second as it was."""
    if any(_runs_of(ddp)):
        vars(ddp).update(require_backward_grad_sync=False, require_forward_param_sync=False)


def _before_load(module: torch.nn.Module, *_: object) -> None:
    reshard(module)
    for run in _runs_of(module):
        run.before_write()


def _after_load(owner: torch.nn.Module | Optimizer, *_: object) -> None:
    if isinstance(owner, Optimizer):
        drop_mixed_momenta(owner)
    for run in _runs_of(owner):
        run.after_write()


def _around_scaler_step(optimizer: object, step: Callable[[], object]) -> object:
    """A step that the scaler skips counts too, so that the workers stay in the same round."""
    own = [(x, x._optimizers.index(optimizer)) for x in _running if optimizer in x._optimizers]
    for sync, index in own:
        sync._has_stepped[index] = False
    result = step()
    for sync, index in own:
        if not sync._has_stepped[index]:
            sync._before_step(index, sync._optimizers[index])
            sync._after_step(index)
    return result
