"""The communication hook for DistributedDataParallel."""

import weakref
from collections.abc import Callable, Mapping

from .._errors import ConfigError
from ..compression.parse import Params
from ..frontend.accumulation import Accumulation
from ..frontend.options import general_keys
from ..runtime.default import init, is_initialized
from ..settings import read_role
from . import _backward, _compat, _sgd, _state_dicts, _step_hooks
from ._buckets import Buckets, named_in
from ._gradients import Gradients
from ._import import DDP, GradScaler, Optimizer, Tensor, torch, uncompiled
from ._owners import any_exchanged, set_owner
from ._packing import KEY, Packed, packed_in
from ._parameters import check_optimizer
from ._step_hooks import Args, ExchangingOptimizer, Kwargs, when_gradients_are_there

REMEDY = (
    "Use a plain optimizer, and call model.register_comm_hook(bps.HookState(model, ...), "
    "bps.compression_hook) on the DDP model; or keep DistributedOptimizer, and leave DDP out"
)


class HookState:
    """The state that `compression_hook` is registered with. It joins the job if need be.

    Args:
        model: The `DistributedDataParallel` model, which may be compiled. The hook averages over
            its process group.
        compression_params: The settings, such as "int4" or "topk k=1%".
        optimizer: The plain optimizer. It is needed to follow SGD's learning rate, and for
            `momentum=nesterov`.
        grad_scaler: The `GradScaler`, if the loss does not go through its `scale()`.

    Example:
        >>> model = DistributedDataParallel(model)
        >>> state = bps.HookState(model, "int4", optimizer)
        >>> model.register_comm_hook(state, bps.compression_hook)
    """

    _label = ""  # what the gradients' names begin with, in place of a number

    def __init__(
        self,
        model: torch.nn.Module,
        compression_params: Params = None,
        optimizer: Optimizer | None = None,
        grad_scaler: GradScaler | None = None,
    ) -> None:
        ddp = _ddp_in(model)
        if optimizer is not None:
            check_optimizer(optimizer)
        if isinstance(optimizer, ExchangingOptimizer):
            raise ConfigError("the hook exchanges by itself; pass the optimizer unwrapped")
        keys = general_keys(compression_params)
        if not is_initialized():
            init(None if read_role() else "torch")
        check_suits_the_hook(ddp)
        named = named_in(ddp)
        if any_exchanged((param for _, param in named), by_hooks_too=False):
            raise ConfigError(f"this model has a DistributedOptimizer already. {REMEDY}")
        gradients = Gradients(
            named,
            keys,
            lambda: optimizer,
            grad_scaler,
            Accumulation(),
            ddp.process_group,
            self._label,
        )
        for _, param in named:
            set_owner(param, gradients)
        self._buckets = Buckets(ddp, gradients)
        self._names = {name: gradients.name_of(param) for name, param in named}
        self._params = dict(named)
        self._hidden: dict[Tensor, Tensor] = {}
        _step_hooks.watch(grad_scaler)
        guard_copies(ddp, self._buckets.before_first_pass)
        if optimizer is None:
            self._buckets.find_optimizers()  # a checkpoint may be loaded before the first pass
            return
        _state_dicts.connect(optimizer)
        if _sgd.is_sgd(optimizer):
            optimizer.register_step_pre_hook(self._before_step)
            optimizer.register_step_post_hook(self._after_step)

    def state_dict(self) -> dict[str, Packed]:
        """A copy of this worker's residuals and momenta. It waits for no other worker."""
        return {KEY: _state_dicts.save([self._buckets.gradients], self._all_names())}

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """Takes what `state_dict` gave. From another worker's, it takes only the momenta."""
        packed = packed_in(state_dict, "HookState")
        _state_dicts.load([self._buckets.gradients], self._all_names(), packed)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """So that the model can be copied and saved."""
        return _Copy, ()

    def _all_names(self) -> dict[str, str]:
        self._buckets.find_optimizers()
        gradients = self._buckets.gradients
        gradients.consider_updates(for_good=False)
        return self._names | gradients.updates.names(self._params)

    @uncompiled
    def _before_step(
        self, optimizer: Optimizer, args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs] | None:
        gradients, is_dummy = self._buckets.gradients, _compat.in_dummy_step(optimizer)

        def update() -> None:
            momenta = gradients.coming_momenta() if is_dummy else gradients.taken_momenta
            self._hidden = _sgd.update_without_momentum(optimizer, momenta)

        return when_gradients_are_there(update, args, kwargs)

    @uncompiled
    def _after_step(self, *_: object) -> None:
        _sgd.put_back(self._hidden)


class OptimizerHookState:
    """The hook's state where it exchanges for a `DistributedOptimizer`."""

    def __init__(self, buckets: Buckets) -> None:
        self._buckets = buckets

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Copy, ()


class _Copy:
    """A state in a copied or unpickled model. Users' pickles name this class."""


@uncompiled
def compression_hook(
    state: HookState, bucket: torch.distributed.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket's gradients with compression, each under its parameter's name.

    Args:
        state: The model's `HookState`.
        bucket: The gradients that DDP has collected.

    Example:
        >>> model.register_comm_hook(bps.HookState(model, "onebit"), bps.compression_hook)
    """
    if isinstance(state, _Copy):
        raise ConfigError(
            "a copy of a HookState holds no state. Make a new one, and give its load_state_dict() "
            "the old one's state_dict()"
        )
    if not isinstance(state, HookState | OptimizerHookState):
        raise ConfigError("register compression_hook with bps.HookState(model, compression_params)")
    if isinstance(bucket, tuple):
        return state._buckets.take_gradient(bucket[1])
    return state._buckets.take(bucket)


def _ddp_in(model: object) -> DDP:
    match model, [*model.children()] if isinstance(model, torch.nn.Module) else []:
        case (DDP() as ddp, _) | (_, [DDP() as ddp]):  # `torch.compile` puts a module around it
            return ddp
    raise ConfigError(
        f"HookState needs the DistributedDataParallel model, not {type(model).__name__}"
        + ". With FSDP2, use DistributedOptimizer or LocalSteps"
        * ("FSDP" in type(model).__name__.upper())
    )


def check_suits_the_hook(ddp: DDP) -> None:
    if getattr(ddp, "skip_all_reduce_unused_params", False):
        raise ConfigError(
            "turn skip_all_reduce_unused_params off; the hook skips unused parameters itself"
        )


def live_state_of(ddp: DDP) -> object:
    """The state of the model's hook, whoever's it is, or `NO_HOOK`."""
    states = _compat.comm_hook_states(ddp)
    return states[-1] if states and not isinstance(states[-1], _Copy) else NO_HOOK


NO_HOOK = object()


def guard_copies(ddp: DDP, before_first_pass: Callable[[], None] | None = None) -> None:
    """A copy of a DDP model has no hook, though it lists one, so it would train uncompressed."""
    ddp.register_forward_pre_hook(_GuardInOriginal(before_first_pass))


class _GuardInOriginal:
    def __init__(self, before_first_pass: Callable[[], None] | None) -> None:
        self._first = before_first_pass

    def __call__(self, ddp: DDP, inputs: object) -> None:
        if self._first and torch.is_grad_enabled():
            first, self._first = self._first, None
            first()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _GuardInCopy, ()


class _GuardInCopy:
    """Refuses only a backward pass, since a copy that is just evaluated needs no hook."""

    _ddp: weakref.ref[DDP] | None = None

    def __call__(self, ddp: DDP, inputs: object) -> None:
        if self._ddp is None and torch.is_grad_enabled():
            self._watch(ddp)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _GuardInCopy, ()

    @uncompiled
    def _watch(self, ddp: DDP) -> None:
        self._ddp = weakref.ref(ddp)
        for param in ddp.parameters():
            _backward.watch(param, self._refuse)

    def _refuse(self, _: Tensor) -> None:
        ddp = self._ddp() if self._ddp else None
        if ddp and _compat.comm_hook_states(ddp) and live_state_of(ddp) is NO_HOOK:
            raise ConfigError(
                "this DDP model is a copy, and PyTorch does not copy a hook, so it would train "
                "uncompressed. Call model.register_comm_hook(bps.HookState(model, ...), "
                "bps.compression_hook) on the copy"
            )
