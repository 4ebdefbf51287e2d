"""The communication hook for DistributedDataParallel."""

from typing import Any

from .._errors import ConfigError
from .._front.accumulation import Accumulation
from .._front.options import general_keys
from .._lifecycle import current, init, is_initialized
from .._settings import read_role
from ..compression.parse import Params
from . import _backward, _sgd
from ._gradients import Entry, Gradients
from ._import import Tensor, torch
from ._tensors import Ready

_Contents = list[tuple[Entry, Tensor | Ready]]


class HookState:
    """For `model.register_comm_hook(state, compression_hook)`. It joins the job if need be.

    The optimizer gives the rates and the momentum, and the scaler its loss scale.
    """

    def __init__(
        self,
        model: Any,
        compression_params: Params = None,
        optimizer: Any = None,
        grad_scaler: Any = None,
    ) -> None:
        ddp = getattr(model, "_orig_mod", model)  # under torch.compile
        if not isinstance(ddp, torch.nn.parallel.DistributedDataParallel):
            raise ConfigError(
                f"HookState needs the DistributedDataParallel model, not {type(model).__name__}"
            )
        if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
            raise ConfigError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
        if hasattr(optimizer, "_wrapped_class"):
            raise ConfigError("the hook exchanges by itself; pass the optimizer unwrapped")
        if getattr(ddp, "skip_all_reduce_unused_params", False):
            raise ConfigError(
                "turn skip_all_reduce_unused_params off; the hook skips unused parameters itself"
            )
        keys = general_keys(compression_params)
        if not is_initialized():
            init(None if read_role() else "torch")
        if (size := ddp.process_group.size()) != current().place.size:
            raise ConfigError(
                f"the model's process group has {size} ranks, and the job {current().place.size}; "
                "the hook averages over all workers"
            )
        named = [(name, p) for name, p in ddp.module.named_parameters() if p.requires_grad]
        self._gradients = Gradients(named, keys, lambda: optimizer, grad_scaler, Accumulation())
        self._buckets: list[tuple[Any, Tensor, Tensor]] = []
        self._known: dict[int, tuple[int, _Contents]] = {}  # with the address of each bucket
        self._idle: dict[Entry, Tensor | Ready] = {}
        self._used: set[Tensor] | None = None
        if ddp.find_unused_parameters or ddp.static_graph:
            self._used = set()
            for _, param in named:
                _backward.watch(param, self._note_use)
        self._hidden: dict[Tensor, Tensor] = {}
        self._unapplied = False  # the gradients hold a result, with its momentum
        self._guarded: set[Tensor] = set()
        if optimizer is not None and _sgd.is_sgd(optimizer):
            optimizer.register_step_pre_hook(self._before_step)
            optimizer.register_step_post_hook(lambda *_: _sgd.put_back(self._hidden))

    def __reduce__(self) -> tuple[Any, ...]:
        """So that the model can be copied and saved."""
        return _Copy, ()

    def _note_use(self, param: Tensor) -> None:
        if self._used is not None and param.grad is not None:
            self._used.add(param)

    def _check_fresh(self, param: Tensor) -> None:
        unapplied, self._unapplied = self._unapplied, False
        if unapplied and param.grad is not None and param.grad.any():
            raise ConfigError(
                "backward() would add to an exchanged gradient, whose momentum would then count "
                "twice. With momentum='nesterov', run all passes but the last under no_sync()"
            )

    def _take(self, bucket: Any) -> Any:
        buffer = bucket.buffer()
        dense = self._gradients.dense(buffer)  # a sparse gradient has a bucket to itself
        for entry, view in self._contents(bucket, buffer, dense):
            if self._used is None or entry.param in self._used:
                self._gradients.start(entry, view)
            else:
                self._idle[entry] = view
        self._buckets.append((future := torch.futures.Future(), buffer, dense))
        if bucket.is_last():
            self._finish()
        return future

    def _contents(self, bucket: Any, buffer: Tensor, dense: Tensor) -> _Contents:
        """They are kept until DDP rebuilds its buckets, since views are slow to make."""
        address = buffer.data_ptr() if dense is buffer else None
        known, contents = self._known.pop(bucket.index(), (None, []))
        if not address or address != known:
            params, contents = bucket.parameters(), []
            views = (
                map(_in_logical_order, bucket.gradients(), params) if dense is buffer else [dense]
            )
            for param, view in zip(params, views, strict=True):
                if (entry := self._gradients.entries.get(param)) is None:
                    raise ConfigError("this HookState was made for another model")
                # A device's tensor is ready for one use only.
                contents.append((entry, Ready(entry.name, view) if view.is_cpu else view))
        if address:
            self._known[bucket.index()] = address, contents
        if bucket.is_last():
            self._known = {i: each for i, each in self._known.items() if i <= bucket.index()}
        return contents

    def _finish(self) -> None:
        """Waits here, and not in DDP, where an error would lose its type and its text."""
        buckets, idle, self._buckets, self._idle = self._buckets, self._idle, [], {}
        if self._used is not None:
            # DDP drops the result for a parameter that no worker used, and its residual with it.
            entries = self._gradients.entries
            (used,) = self._gradients.anywhere(param in self._used for param in entries)
            self._used.clear()
            for entry, wanted in zip(entries.values(), used, strict=True):
                if wanted and entry in idle:
                    self._gradients.start(entry, idle[entry])
        self._gradients.finish()
        self._unapplied = True
        for param in self._gradients.moved.keys() - self._guarded:
            self._guarded.add(param)
            _backward.watch(param, before=self._check_fresh)
        for future, buffer, dense in buckets:
            future.set_result(buffer if dense is buffer else dense.to_sparse(buffer.sparse_dim()))

    def _before_step(self, optimizer: Any, arguments: Any, options: Any) -> Any:
        closure = arguments[1] if len(arguments) > 1 else options.get("closure")
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._unapplied = False
        if self._gradients.moved:
            self._hidden = _sgd.update_without_momentum(optimizer, self._gradients.moved)
        return None if closure is None else ((optimizer, lambda: loss), {})


class _Copy:
    def _take(self, bucket: Any) -> Any:
        raise ConfigError(
            "a copy of a HookState holds no state. Make a new one, and keep its residuals with "
            "bps.save_state() and bps.load_state()"
        )


def _in_logical_order(view: Tensor, param: Tensor) -> Tensor:
    """A bucket holds a gradient in its parameter's layout, whatever its own view says."""
    if param.is_contiguous() or torch.empty_like(param, device="meta").stride() != param.stride():
        return view
    return view.as_strided(param.shape, param.stride(), view.storage_offset())


def compression_hook(
    state: HookState, bucket: torch.distributed.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket's gradients with compression, each under its parameter's name."""
    if not isinstance(state, HookState | _Copy):
        raise ConfigError("register compression_hook with bps.HookState(model, compression_params)")
    return state._take(bucket)
