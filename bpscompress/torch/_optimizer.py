"""`DistributedOptimizer`: any optimizer, with its gradients exchanged."""

import copyreg
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, SupportsIndex

from .._errors import ConfigError
from .._log import listed
from ..compression.parse import Params
from ..frontend.accumulation import read_accumulation
from ..frontend.options import HalfCast, NoCast, Op, general_keys
from ..frontend.process_sets import ProcessSet, global_process_set
from . import _compat, _optimizer_in_ddp, _sgd, _state_dicts, _step_hooks
from ._compression import Compression
from ._functions import allreduce
from ._gradients import Gradients
from ._groups import AnyGroup
from ._import import GradScaler, Optimizer, Tensor, torch, uncompiled
from ._packing import KEY
from ._parameters import check_optimizer, params_of
from ._passes import Passes


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: NoCast | HalfCast = Compression.none,
    backward_passes_per_step: int = 1,
    op: Op = Op.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    compression_params: Params = None,
    grad_scaler: GradScaler | None = None,
    average_aggregated_gradients: bool = False,
    global_batch_count_per_step: int | None = None,
    group: AnyGroup = None,
) -> "WrappedOptimizer":
    """Returns an optimizer of the same class and state, whose gradients are averaged over all
    workers by the time that the last `backward()` of a step returns.

    Error feedback and the momentum in front of the codec follow Zheng, Huang and Kwok,
    "Communication-Efficient Distributed Blockwise Momentum SGD with Error-Feedback" (NeurIPS 2019).

    Args:
        optimizer: Any of PyTorch's optimizers. Use the result in its place.
        named_parameters: The names to use in logs and statistics.
        compression: Horovod's argument, where `Compression.fp16` means `values="float16"`.
        backward_passes_per_step: The number of passes whose gradients add up to one step.
        op: `Average` or `Sum`, over the workers.
        gradient_predivide_factor: Divides the gradients before they are added, and multiplies the
            result.
        num_groups: Has no effect, because small gradients are always sent together.
        groups: Has no effect either.
        sparse_as_dense: Turns off the warning that sparse gradients are sent as dense ones.
        process_set: Horovod's way to give `group`. A worker that is no member trains by itself.
        compression_params: The settings, such as "int4". A parameter group's `compression_params`
            override them key by key, and a parameter's `byteps_*` attributes override both.
        grad_scaler: The `GradScaler`, if the loss does not go through its `scale()`.
        average_aggregated_gradients: Also divides by the number of passes.
        global_batch_count_per_step: The number of passes that all workers make together in one
            step, in place of `backward_passes_per_step`.
        group: The workers to average over, if not all: a process group, or a dimension of a
            `DeviceMesh`. Under FSDP2 these are the ranks that hold the same shard.

    Example:
        >>> optimizer = bps.DistributedOptimizer(
        ...     torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        ...     model.named_parameters(),
        ...     compression_params="topk k=1% momentum=nesterov",
        ... )
    """
    check_optimizer(optimizer)
    if process_set is not global_process_set:
        if group is not None:
            raise ConfigError("pass either process_set or group, not both")
        group = process_set
    keys = general_keys(compression_params, compression)
    accumulation = read_accumulation(
        op,
        gradient_predivide_factor,
        backward_passes_per_step,
        average_aggregated_gradients,
        global_batch_count_per_step,
    )
    names = _Names(optimizer, named_parameters)

    kind: type = getattr(optimizer, "_wrapped_class", type(optimizer))
    wrapper = object.__new__(_subclass(kind))
    # A scheduler puts a `step` of its own on the instance, which would go around ours.
    Optimizer.__setstate__(wrapper, {k: v for k, v in vars(optimizer).items() if k != "step"})
    named = [(names.of(param), param) for param in params_of(optimizer)]
    gradients = Gradients(named, keys, weakref.ref(wrapper), grad_scaler, accumulation, group)
    wrapper._bps = _WrapperState(optimizer, names, gradients, Passes(gradients, sparse_as_dense))
    optimizer.register_load_state_dict_post_hook(functools.partial(_follow, weakref.ref(wrapper)))
    _step_hooks.watch(grad_scaler)
    _optimizer_in_ddp.watch()
    _state_dicts.connect(wrapper)
    return wrapper


def _follow(wrapper: weakref.ref[Optimizer], loaded: Optimizer) -> None:
    """Loading replaces what the original and the wrapper share."""
    if (own := wrapper()) is not None:
        own.state, own.param_groups = loaded.state, loaded.param_groups


class _Names:
    def __init__(self, optimizer: Optimizer, named_parameters: Iterable[object] | None) -> None:
        self._names: dict[Tensor, str] = {}
        self._taken: dict[str, Tensor] = {}
        for pair in named_parameters if named_parameters is not None else _own_names(optimizer):
            match pair:
                case (str(name), Tensor() as param):
                    if self._taken.setdefault(name, param) is not param:
                        raise ConfigError(
                            f"named_parameters has two parameters named {name!r}. For several "
                            "models, give each a prefix: model.named_parameters(prefix='...')"
                        )
                    self._names.setdefault(param, name)
                case _:
                    raise ConfigError(
                        "named_parameters must be pairs of a name and a parameter; "
                        "pass model.named_parameters()"
                    )
        unnamed = [p for p in params_of(optimizer) if p not in self._names]
        if named_parameters is not None and unnamed:
            shapes = listed((str(tuple(param.shape)) for param in unnamed), 3)
            raise ConfigError(
                f"named_parameters lacks {len(unnamed)} of the optimizer's parameters, with shapes "
                f"{shapes}; name them all, or pass None. A generator can be used only once"
            )

    def of(self, param: Tensor) -> str:
        return self._names.setdefault(param, f"parameter({len(self._names)})")


def _own_names(optimizer: Optimizer) -> Iterator[tuple[str, Tensor]]:
    for group in optimizer.param_groups:
        yield from zip(group.get("param_names", ()), group["params"], strict=False)


class _WrapperState(NamedTuple):
    """All in one attribute, so that no name clashes with the wrapped class's."""

    original: Optimizer
    names: _Names
    gradients: Gradients
    passes: Passes


@functools.cache
def _subclass(kind: type[Optimizer]) -> type["WrappedOptimizer"]:
    # PyTorch runs the step's hooks around the wrapper's own `step`.
    own = {"_wrapped_class": kind, "_inner_step": _compat.step_without_hooks(kind)}
    return type(kind.__name__, (WrappedOptimizer, kind), own)


class WrappedOptimizer(_step_hooks.ExchangingOptimizer):
    """What `DistributedOptimizer` adds to the class of the optimizer that it is given."""

    _bps: _WrapperState
    _wrapped_class: type[Optimizer]
    _inner_step: Callable[..., object]

    @property
    def backward_passes_per_step(self) -> int:
        """The number of backward passes that this worker makes for each step."""
        return self._bps.passes.passes_per_step

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Changes that number. Call it between steps, on all workers."""
        gradients = self._bps.gradients
        gradients.accumulation = gradients.accumulation.with_passes(passes)

    @uncompiled
    def synchronize(self) -> None:
        """Exchanges this step's gradients, unless that has been done."""
        self._adopt_new_parameters()
        self._bps.passes.synchronize()

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """For Horovod's scripts. `step` never exchanges gradients twice, inside this or not."""
        yield

    @uncompiled
    def step(self, closure: Callable[[], object] | None = None, **options: object) -> Any:
        own = self._bps
        _compat.tell_scheduler_of_step(own.original)
        if _compat.in_dummy_step(self):  # an exchange would change the residuals and momenta
            return self._update(own.gradients.coming_momenta(), options)
        if closure is not None and not _sgd.is_sgd(self):
            loss = self._inner_step(self._exchanging(closure), **options)
        else:
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            self._adopt_new_parameters()
            own.passes.synchronize(stepping=True)
            _step_hooks.applying(self)
            result = self._update(own.gradients.taken_momenta, options)
            loss = result if closure is None else loss
        own.passes.applied()
        _step_hooks.applied(self)
        return loss

    @uncompiled
    def zero_grad(self, *args: bool, **kwargs: bool) -> None:
        self._bps.passes.discard()
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, object]) -> None:
        super().add_param_group(param_group)
        self._adopt_new_parameters()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_bps"}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        vars(self._bps.original).update(state=self.state, param_groups=self.param_groups)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """A copy is in no job, so it is the plain optimizer."""
        state = self.__getstate__()
        if packed := _state_dicts.of_optimizer(self):
            first, *others = state["param_groups"]
            state["param_groups"] = [first | {KEY: packed}, *others]
        return copyreg._reconstructor, (self._wrapped_class, object, None), state  # type: ignore[attr-defined]

    def _update(self, momenta: dict[Tensor, float], options: dict[str, object]) -> object:
        hidden = _sgd.update_without_momentum(self, momenta)
        if isinstance(self, torch.optim.SparseAdam):
            hidden = {p: p.grad for p in params_of(self) if p.grad is not None}
            _sgd.put_back({param: dense.to_sparse(1) for param, dense in hidden.items()})
        try:
            return self._inner_step(**options)
        finally:
            _sgd.put_back(hidden)

    def _adopt_new_parameters(self) -> None:
        _, names, gradients, passes = self._bps
        for param in params_of(self):
            if param not in gradients.parameters and param not in passes.handed_over:
                passes.watch(gradients.add(names.of(param), param))

    def _exchanging(self, closure: Callable[[], object]) -> Callable[[], object]:
        """Each evaluation has an exchange of its own."""
        evaluated = False

        def evaluate() -> object:
            nonlocal evaluated
            if evaluated:
                self._bps.passes.applied()
            loss, evaluated = closure(), True
            self.synchronize()
            _step_hooks.applying(self)
            if not isinstance(self, torch.optim.LBFGS):
                return loss
            # It decides by the loss, so all workers need the same one.
            gradients = self._bps.gradients
            name = gradients.group.full_name(f"{gradients.label}/loss()")
            return allreduce(torch.as_tensor(loss).detach(), gradients.accumulation.average, name)

        return evaluate
