"""When the gradients of a DistributedDataParallel model are exchanged: bucket by bucket."""

import gc
import weakref
from itertools import compress

from .._errors import ConfigError
from ..frontend.adam import ALTERNATIVES
from . import _backward, _compat, _state_dicts
from ._gradients import Gradients
from ._import import DDP, Tensor, torch, uncompiled
from ._owners import owner_of
from ._parameters import TorchParameter
from ._tensors import StagedTensor

_Contents = list[tuple[TorchParameter, Tensor | StagedTensor]]

# How many passes search for the script's optimizer, for as long as none has stepped.
_SEARCHES = 3


def named_in(ddp: DDP) -> list[tuple[str, Tensor]]:
    """Without the parameters that the script has told DDP to leave alone."""
    named = ddp.module.named_parameters()
    return [(name, param) for name, param in named if name not in ddp.parameters_to_ignore]


class Buckets:
    def __init__(self, ddp: DDP, gradients: Gradients) -> None:
        self._ddp, self.gradients = weakref.ref(ddp), gradients
        self._waiting: list[tuple[torch.futures.Future[Tensor], Tensor, Tensor]] = []
        self._known: dict[int, _Contents] = {}  # by a bucket's address, from the last pass
        self._current: dict[int, _Contents] = {}
        self._idle: dict[TorchParameter, Tensor | StagedTensor] = {}
        self._sent: set[TorchParameter] = set()  # those that DDP has handed over in this pass
        trained = (param for _, param in named_in(ddp) if param.requires_grad)
        self._in_buckets = set(map(self._parameter_of, trained))  # until a pass has shown them
        self._knows_the_last = False
        self._searches_left = _SEARCHES
        self._pass_end = _backward.PassEnd()
        self._used: set[Tensor] | None = None
        if ddp.find_unused_parameters or ddp.static_graph:
            self._used = set()
        for param in gradients.parameters:
            after = self._arrived if self._used is not None or not param.requires_grad else None
            _backward.watch(param, after, self._arriving)

    def take(self, bucket: torch.distributed.GradBucket) -> torch.futures.Future[Tensor]:
        self._begin()
        buffer = bucket.buffer()
        dense = self.gradients.dense(buffer)  # a sparse gradient has a bucket to itself
        for parameter, view in self._contents(bucket, buffer, dense):
            self._sent.add(parameter)
            if self._used is None or parameter.tensor in self._used:
                self._start(parameter, view)
            else:
                self._idle[parameter] = view
        future: torch.futures.Future[Tensor] = torch.futures.Future()
        self._waiting.append((future, buffer, dense))
        ddp = self._ddp()
        # In a static graph's first pass every bucket has the index 0, so none need be the last.
        if bucket.is_last() or (ddp and ddp.static_graph and not self._knows_the_last):
            self._knows_the_last |= bucket.is_last()
            self._finish_buckets()
            if _backward.is_running():
                self._pass_end.call_then(self._pass_ended)
            elif bucket.is_last():
                self._pass_ended()
        return future

    def take_gradient(self, param: Tensor) -> None:
        """Under `optimize_ddp="python_reducer"`, DDP has no buckets."""
        self._begin()
        parameter = self._parameter_of(param)
        if parameter in self.gradients.begin().under_way:
            raise ConfigError(
                f"{parameter.name}: under optimize_ddp='python_reducer' its gradient came twice in "
                "one pass; give activation checkpointing use_reentrant=False"
            )
        param.grad = gradient = self.gradients.dense(parameter.gradient().tensor)
        self._start(parameter, gradient)
        if _compat.in_compiled_autograd():
            self._finish()
        else:
            self._pass_end.call_then(self._gradients_ended)

    def find_optimizers(self) -> None:
        """A script may make and load its optimizer after the hook, or make it anew."""
        if self.gradients.last_stepper and self.gradients.last_stepper():
            self._searches_left = _SEARCHES
        elif self._searches_left:
            _state_dicts.connect_optimizers_of(self.gradients)
            if len(self.gradients.updates.optimizers) > 1:
                gc.collect()  # so that all workers agree on which of those are still there

    @uncompiled
    def before_first_pass(self) -> None:
        """A residual that was loaded for the optimizer's updates is needed in the forward pass."""
        if self.gradients.is_active:
            self.find_optimizers()
            self.gradients.consider_updates(for_good=False)

    def _begin(self) -> None:
        if not self._sent and self.gradients.current is None:
            self.find_optimizers()
            self._searches_left = max(self._searches_left - 1, 0)

    def _arriving(self, param: Tensor) -> None:
        self.gradients.note_scaler()
        self.gradients.pending.arriving(param)

    def _arrived(self, param: Tensor) -> None:
        if self._used is not None and param.grad is not None:
            self._used.add(param)
        parameter = self.gradients.parameters.get(param)
        if (
            parameter is None
            or parameter in self._in_buckets
            or owner_of(param) is not self.gradients
        ):
            return
        # Its exchange follows that of the others, at the end of the pass.
        others_train = any(each.tensor.requires_grad for each in self._in_buckets)
        if self._ddp() and (not others_train or _compat.in_compiled_autograd()):
            raise ConfigError(
                f"{parameter.name} was unfrozen after DDP was built, and here DDP starts no "
                "exchange for it; build DDP and its HookState again"
            )

    def _start(self, parameter: TorchParameter, gradient: Tensor | StagedTensor) -> None:
        param, pending = parameter.tensor, self.gradients.pending
        if param in pending and pending.is_still_in_grad(
            param
        ):  # the script accumulates without no_sync()
            if param in self.gradients.taken_momenta:
                pending.refuse(
                    param,
                    "backward() has added to an exchanged gradient, whose momentum would count "
                    "twice. With momentum='nesterov', run all passes but the last under no_sync()",
                )
            pending.build_on(param)
        self.gradients.start(parameter, gradient)

    def _parameter_of(self, param: Tensor) -> TorchParameter:
        if (parameter := self.gradients.parameters.get(param)) is None:
            raise ConfigError("this HookState was made for another model")
        return parameter

    def _contents(
        self, bucket: torch.distributed.GradBucket, buffer: Tensor, dense: Tensor
    ) -> _Contents:
        """They are kept until DDP rebuilds its buckets, since views are slow to make."""
        address = buffer.data_ptr() if dense is buffer and buffer.numel() else 0
        if (contents := self._known.get(address)) is None:
            params, contents = bucket.parameters(), []
            views = (
                map(_in_logical_order, bucket.gradients(), params) if dense is buffer else [dense]
            )
            for parameter, view in zip(map(self._parameter_of, params), views, strict=True):
                # A device's tensor is ready for one use only.
                contents.append(
                    (parameter, StagedTensor(parameter.name, view) if view.is_cpu else view)
                )
        if address:
            self._current[address] = contents
        return contents

    def _finish_buckets(self) -> None:
        """Waits here, and not in DDP, where an error would lose its type and its text."""
        waiting, idle, self._waiting, self._idle = self._waiting, self._idle, [], {}
        if self._used is not None:
            # DDP drops the result for a parameter that no worker used.
            parameters = [*self.gradients.parameters.values()]
            self.gradients.begin()
            used = (parameter.tensor in self._used for parameter in parameters)
            with self.gradients.waiting():
                missing, _ = self.gradients.averaging.missing(parameters, used)
            self._used.difference_update(parameter.tensor for parameter in self._sent)
            for parameter in filter(idle.__contains__, missing):
                self._start(parameter, idle[parameter])
        self._finish()
        for future, buffer, dense in waiting:
            future.set_result(buffer if dense is buffer else dense.to_sparse(buffer.sparse_dim()))

    def _finish(self) -> None:
        has_joined = not (_backward.is_running() or _compat.in_compiled_autograd())
        if self.gradients.updates and has_joined:
            self.gradients.job.engine.fail(
                "has run out of data under DDP's join(), but the others exchange their optimizers' "
                "updates, which it cannot follow. bps.LocalSteps allows uneven steps. "
                + ALTERNATIVES
            )
        done = self.gradients.finish()
        if not _backward.is_running():  # under join(), for the workers who still train
            self.gradients.pending.keep(parameter.tensor for parameter in done.under_way)

    def _pass_ended(self) -> None:
        self._in_buckets, self._sent = self._sent, set()
        self._known, self._current = self._current, {}
        self._exchange_the_rest()

    def _gradients_ended(self) -> None:
        self._finish()
        self._exchange_the_rest()

    def _exchange_the_rest(self) -> None:
        """DDP knows only of the parameters that needed gradients when it was built."""
        parameters = self.gradients.parameters
        for name, param in named_in(ddp) if (ddp := self._ddp()) else ():
            if param.requires_grad and param not in parameters:
                raise ConfigError(
                    f"{name} was added after DDP was built, so the workers may not have the same "
                    "weights for it; build DDP and its HookState again"
                )
        rest = [
            e for e in parameters.values() if e.tensor.requires_grad and e not in self._in_buckets
        ]
        if not rest:
            return
        # An optimizer's other parameters may be in another DDP model, which has exchanged them.
        done, in_pass = self.gradients.pending.is_just_a_result, _backward.is_running()
        own = [
            in_pass and parameter.tensor.grad is not None and not done(parameter.tensor)
            for parameter in rest
        ]
        computed = {*compress(rest, own)}
        self.gradients.begin()
        for parameter in self.gradients.averaging.missing(rest, own)[0]:
            param = parameter.tensor
            has = param.grad if parameter in computed else None
            gradient = torch.zeros_like(param) if has is None else self.gradients.dense(has)
            self._start(parameter, gradient)
            param.grad = gradient if _backward.is_running() else param.grad
        self._finish()


def _in_logical_order(view: Tensor, param: Tensor) -> Tensor:
    """A bucket holds a gradient in its parameter's layout, whatever its own view says."""
    if param.is_contiguous() or torch.empty_like(param, device="meta").stride() != param.stride():
        return view
    return view.as_strided(param.shape, param.stride(), view.storage_offset())
