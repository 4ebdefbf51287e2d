"""All that this front end uses of PyTorch's private parts, each with the reason.

A name that is read raises `ConfigError` if it has gone. The few that are only written or probed for
cannot tell, and say what would then happen. Add a release to `TESTED_WITH` once tests/pytorch has
passed on it.
"""

import functools
import gc
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from .._errors import ConfigError
from ._import import DDP, GradScaler, Optimizer, RemovableHandle, Tensor, torch, uncompiled

TESTED_WITH = ("2.13",)

Kind = TypeVar("Kind")


def _get(owner: object, path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), owner)
    except AttributeError:
        raise _gone(f"{getattr(owner, '__name__', type(owner).__name__)}.{path}") from None


def _gone(name: str) -> ConfigError:
    return ConfigError(
        f"bpscompress needs {name}, which PyTorch {torch.__version__} does not have. It was tested "
        f"with PyTorch {', '.join(TESTED_WITH)}; install that, or a newer bpscompress"
    )


@functools.cache
def _from_torch(path: str) -> Any:
    return _get(torch, path)


# Autograd has no public hook for the end of a backward pass. `register_multi_grad_hook` runs before
# the last gradient is accumulated, and once for each pass that reentrant checkpointing nests.


def backward_task() -> int:
    """The number of the innermost backward pass on this thread, or -1 outside any."""
    task: int = _from_torch("_C._current_graph_task_id")()
    return task


def at_end_of_task(then: Callable[[], None]) -> None:
    """From inside a backward pass, which may itself be inside another."""
    _from_torch("autograd.Variable._execution_engine.queue_callback")(then)


def outer_node() -> torch.autograd.graph.Node | None:
    """At the end of a nested pass, this is the node of the outer pass that ran it."""
    node: torch.autograd.graph.Node | None = _from_torch("_C._current_autograd_node")()
    return node


def in_compiled_autograd() -> bool:
    """There nothing runs at the end of a pass, and no public call says so in an uncompiled hook.
    Without the flag, which older releases lack, compiled autograd goes unnoticed."""
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(compiler, "in_compiled_autograd_region", False))


def write_count(tensor: Tensor) -> int:
    """No hook reports a write in place, such as a module's `zero_grad(set_to_none=False)`."""
    try:
        return tensor._version
    except AttributeError:
        raise _gone("Tensor._version") from None


def foreign_sharding(tensor: Tensor) -> str | None:
    """These libraries mark a parameter only privately. Without the marks it is not refused."""
    if hasattr(tensor, "_fsdp_flattened") or hasattr(tensor, "_is_flat_param"):
        return "FSDP1 (FullyShardedDataParallel)"
    return "DeepSpeed" if hasattr(tensor, "ds_id") or hasattr(tensor, "_hp_mapping") else None


def is_fsdp_root(module: torch.nn.Module) -> bool:
    """For one of FSDP2's modules, which knows it from its first forward pass on."""
    return bool(_get(_get(module, "_get_fsdp_state")(), "_is_root"))


def module_that_was_compiled(model: torch.nn.Module) -> torch.nn.Module | None:
    """`torch.compile` keeps it under this name. Under another, that would show in checkpoints."""
    return dict(model.named_children()).get("_orig_mod")


def instances_of(kind: type[Kind]) -> list[Kind]:
    """PyTorch lists neither optimizers nor DDP models. This takes tens of milliseconds."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def schedulers_inside(scheduler: object) -> list[object]:
    """`SequentialLR` and `ChainedScheduler` do not list theirs publicly."""
    return list(getattr(scheduler, "_schedulers", ()))


def step_without_hooks(kind: type[Optimizer]) -> Callable[..., object]:
    """PyTorch wraps each class's `step` in its hooks, so a subclass would run them twice."""
    step: Callable[..., object] = kind.step
    return _get(step, "__wrapped__") if getattr(step, "hooked", False) else step


def state_dict_hooks(optimizer: Optimizer) -> list[object] | None:
    """Hooks cannot be listed publicly, and two optimizers may share theirs. This is None for a
    framework's subclass that skips the constructor, and only stands for another optimizer."""
    name = "_optimizer_state_dict_post_hooks"
    if name in vars(optimizer):
        return list(vars(optimizer)[name].values())
    _get(Optimizer([torch.empty(0)], {}), name)
    return None


def run_first(hook: RemovableHandle) -> RemovableHandle:
    """An optimizer's hooks for its step have no option to go before the others."""
    _get(hook, "hooks_dict_ref")().move_to_end(hook.id, last=False)
    return hook


def tell_scheduler_of_step(optimizer: Optimizer) -> None:
    """A scheduler that was made before wrapping watches the original's `step`, which never runs.
    If this flag lost its meaning, the scheduler would warn of the order of calls."""
    vars(optimizer)["_opt_called"] = True


def make_scaler_unscale(optimizer: Optimizer) -> None:
    """A scaler leaves unscaling to a fused step, unless this flag is off."""
    name = "_step_supports_amp_scaling"
    if optimizer.defaults.get("fused") and name not in vars(optimizer):  # as in an unpickled one
        _get(torch.optim.SGD(optimizer.param_groups[0]["params"], 0.0, fused=True), name)
    vars(optimizer)[name] = False


def skips_for_overflow(optimizer: Optimizer) -> bool:
    """A scaler calls a fused step even after an overflow, and tells it by this attribute alone."""
    return bool(getattr(optimizer, "found_inf", False))


def in_dummy_step(optimizer: Optimizer) -> bool:
    """Whether `torch.distributed.checkpoint` is stepping just to make the optimizer's state.

    Hooks see only zero gradients and a learning rate of zero, which a real step can have on one
    worker alone. So this looks for the caller, and only once those cheap signs are there.
    """
    module = sys.modules.get("torch.distributed.checkpoint.state_dict")
    if not module or getattr(optimizer, "state", None) or optimizer.param_groups[0].get("lr"):
        return False
    caller, frame = inspect.unwrap(_get(module, "_init_optim_state")), inspect.currentframe()
    while frame and frame.f_code is not caller.__code__:
        frame = frame.f_back
    return frame is not None


def comm_hook_states(ddp: DDP) -> list[object]:
    """DDP has no public way to ask whether it has a communication hook."""
    return [state for _, state in _get(ddp, "_comm_hooks")]


def finished_work(result: object) -> torch.distributed.Work:
    """A process group that is written in Python has no public way to make a `Work`."""
    future: torch.futures.Future[object] = torch.futures.Future()
    future.set_result(result)
    make = _from_torch("_C._distributed_c10d._create_work_from_future")
    work: torch.distributed.Work = make(future)
    return work


def add_older_names(process_group: type) -> None:
    """Older releases call a process group's `all_gather_single` by a private name."""
    process_group._allgather_base = process_group.all_gather_single  # type: ignore[attr-defined]


# `GradScaler` has no hooks at all, and its scale must be known before a gradient is compressed. So
# its class is patched, in ways that change nothing for other optimizers.


@functools.cache
def hook_scaler(
    kind: type,
    after_scale: Callable[[GradScaler, object], object],
    before_unscale: Callable[[GradScaler, object], None],
) -> None:
    """`after_scale` gets the scaled loss and returns it. `before_unscale` gets an optimizer whose
    gradients the scaler is about to divide and to search for overflows."""
    for name in ("scale", "unscale_", "step"):
        _get(GradScaler, name)
    if issubclass(kind, GradScaler) and "scale" in vars(kind):
        _patch_scale(kind, "scale", after_scale)
    for name in {"unscale_", "step"} & vars(kind).keys():
        _patch_unscale(kind, name, uncompiled(before_unscale))


@functools.cache
def wrap_scaler_step(around: Callable[[object, Callable[[], object]], object]) -> None:
    """`around` gets the optimizer, and a function that runs the scaler's step, or skips it."""
    plain = _get(GradScaler, "step")

    @functools.wraps(plain)
    def step(scaler: GradScaler, optimizer: object, *args: object, **kwargs: object) -> object:
        return around(optimizer, lambda: plain(scaler, optimizer, *args, **kwargs))

    setattr(GradScaler, "step", uncompiled(step))  # noqa: B010


def _patch_scale(kind: type, name: str, hook: Callable[[GradScaler, object], object]) -> None:
    plain = vars(kind)[name]

    @functools.wraps(plain)
    def scale(scaler: GradScaler, outputs: object) -> object:
        scaled = plain(scaler, outputs)
        return scaled if scaled is outputs else hook(scaler, scaled)

    setattr(kind, name, uncompiled(scale))


def _patch_unscale(kind: type, name: str, hook: Callable[[GradScaler, object], None]) -> None:
    plain = vars(kind)[name]

    @functools.wraps(plain)
    def method(scaler: GradScaler, optimizer: object, *args: object, **kwargs: object) -> object:
        if not any(map(callable, (*args, kwargs.get("closure")))):
            hook(scaler, optimizer)
        return plain(scaler, optimizer, *args, **kwargs)

    setattr(kind, name, method)
