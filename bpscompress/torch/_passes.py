"""When an optimizer's gradients are exchanged: once for each step, during its last pass."""

import gc
import weakref
from collections import Counter
from collections.abc import Iterable
from itertools import compress
from threading import RLock

from .._errors import ConfigError
from . import _backward, _compat
from ._coordinator import Caller, coordinator_of
from ._gradients import Gradients
from ._import import Optimizer, RemovableHandle, Tensor, torch
from ._owners import owner_of, passes_of, set_owner
from ._parameters import TorchParameter
from ._pending import is_zero
from ._samples import fingerprint
from ._sharding import is_sharded, local


class Passes:
    """Counts the backward passes of one `DistributedOptimizer`, and starts its exchanges."""

    def __init__(self, gradients: Gradients, sparse_as_dense: bool) -> None:
        self.gradients, self._sparse_as_dense = gradients, sparse_as_dense
        self._hooks: dict[Tensor, list[RemovableHandle]] = {}
        # The parameters that newer optimizers exchange. Those must last as long as this one.
        self.handed_over: dict[Tensor, Optimizer | None] = {}
        self._lock = RLock()  # each device's gradients come on a thread of its own
        gradients.passes = weakref.ref(self)
        self._coordinator = coordinator_of(gradients.group)
        self._coordinator.add(int(gradients.label), self)

        self._count = 0
        self._has_stepped = self._is_in_ddp = False
        self._caught_up = False  # some workers got the last result in backward(), and some later
        self._used_by: weakref.WeakSet[Passes] = weakref.WeakSet()  # have stepped with this result
        self._arrivals: Counter[TorchParameter] = Counter()  # in this pass
        self._most_arrivals: dict[TorchParameter, int] = {}  # in any pass so far
        # The write counts of one gradient after the last pass, and of all after the last step.
        self._after_pass: dict[Tensor, int] = {}
        self._after_step: dict[Tensor, tuple[weakref.ref[Tensor], int]] = {}
        self._shards: dict[Tensor, weakref.ref[Tensor]] = {}  # the gradients that FSDP last gave
        if any(older and not older._has_stepped for older in map(passes_of, gradients.parameters)):
            gc.collect()  # so that all workers agree on which of those are still there
        for parameter in gradients.parameters.values():
            self.watch(parameter)

    @property
    def passes_per_step(self) -> int:
        return self.gradients.accumulation.own_passes(self.gradients.rank_info)

    def watch(self, parameter: TorchParameter) -> None:
        param, own = parameter.tensor, self.gradients.optimizer
        if (older := passes_of(param)) and older is not self:
            # One that has stepped may well be retired, and one that has not is still to be used.
            theirs = older.gradients.optimizer
            is_other = own is not None and theirs is not None and theirs.state is not own.state
            parameter.is_shared = older.gradients.parameters[param].is_shared or (
                is_other and not older._has_stepped
            )
            older._hand_over(param, own)
        set_owner(param, self.gradients)
        if not self._is_in_ddp:
            self._hooks[param] = _backward.watch(param, self._arrived, self._arriving)

    def leave_to_ddp(self) -> None:
        """Gradients that come about in another way are still exchanged, in `step()`."""
        self._is_in_ddp = True
        while self._hooks:
            for hook in self._hooks.popitem()[1]:
                hook.remove()

    def synchronize(self, stepping: bool = False) -> None:
        """Sees to it that all gradients of this optimizer have been exchanged, by it or another."""
        involved = self._involved()
        for other in involved:
            ours, theirs = self.gradients.accumulation, other.gradients.accumulation
            if ours != theirs:
                raise ConfigError(
                    "optimizers that share parameters share their exchange, so give them the same "
                    "op, backward_passes_per_step and other options for accumulation"
                )
            if other.gradients.exchanged and other.gradients.pending.all_unset:
                other._start_again()
            if other.gradients.exchanged and not (other._is_in_ddp or other._caught_up):
                other._look_at_replaced()
        if due := [each for each, own in involved.items() if not each._has_result_for(self, own)]:
            self._coordinator.exchange(
                self.gradients.group, [*due], "step" if stepping else "synchronize"
            )
        for each in involved if stepping else ():
            if each._caught_up:
                each._check_same_gradients()

    def applied(self) -> None:
        """A step has used the gradients. Those that stay as they are need no further exchange."""
        self._has_stepped = True
        for each, params in self._involved().items():
            each._count = 0
            each._used_by.add(self)
            for param in params:
                if (gradient := param.grad) is not None:
                    each._after_step[param] = weakref.ref(gradient), _write_count(gradient)

    def discard(self) -> None:
        """This optimizer's gradients are zeroed."""
        for each, params in self._involved().items():
            each._start_again()
            each.gradients.pending.drop(params)

    def _involved(self) -> dict["Passes", list[Tensor]]:
        involved = {self: list(self.gradients.parameters)} if self.gradients.parameters else {}
        for param in self.handed_over:
            if (owner := owner_of(param)) and owner.passes and (newer := owner.passes()):
                involved.setdefault(newer, []).append(param)
        return involved

    def _start_again(self) -> None:
        if self.gradients.current and self.gradients.current.under_way and self.gradients.is_active:
            # A pass broke off, and the other workers wait for the rest.
            self._coordinator.exchange(self.gradients.group, [self], "synchronize")
        self.gradients.current, self.gradients.exchanged = None, False
        self._count, self._caught_up = 0, False
        self._used_by.clear()
        self._arrivals.clear()

    def _hand_over(self, param: Tensor, newer: Optimizer | None) -> None:
        self.handed_over[param] = newer
        self.gradients.remove(param)
        for hook in self._hooks.pop(param, ()):
            hook.remove()

    def _has_result_for(self, stepper: "Passes", params: list[Tensor]) -> bool:
        """One that another optimizer has applied still serves those that share its parameters."""
        shares = bool(self._used_by) and stepper not in self._used_by and not self._is_in_ddp
        return self.gradients.exchanged or (shares and any(p.grad is not None for p in params))

    def _look_at_replaced(self) -> None:
        """The script has made new gradients from the results, or has put its own in their place.
        Only the latter differ between workers, and need an exchange."""
        if (replaced := self.gradients.pending.replaced()) and not self._are_same(replaced):
            self.gradients.pending.drop(replaced)
            self.gradients.exchanged = False

    def _are_same(self, params: Iterable[Tensor]) -> bool:
        params = {param for param in params if param not in self.gradients.updates}
        gradients = (
            p.grad for p in self.gradients.parameters if p in params and p.grad is not None
        )
        own, name = hash(tuple(map(fingerprint, gradients))), f"{self.gradients.label}/same()"
        return len(set(self.gradients.group.allgather_object(own, name))) == 1

    def _check_same_gradients(self) -> None:
        self._caught_up = False
        if not self._are_same(self.gradients.parameters):
            raise ConfigError(
                "a worker had too few backward passes, so it got the average only in step(), and "
                "the others have clipped or changed theirs since. The replicas would drift apart; "
                "call optimizer.synchronize() on all workers before changing gradients"
            )

    def _arriving(self, param: Tensor) -> None:
        now = self.gradients.current
        if now and (sent := now.under_way.get(self.gradients.parameters[param])) is not None:
            if param.grad is sent:  # it must not be added to while it is exchanged
                param.grad = None
            return
        self.gradients.pending.is_still_in_grad(param, trust_zeros=True)
        if self._count and not self._arrivals and self._zeroed_elsewhere():
            self._start_again()

    def _zeroed_elsewhere(self) -> bool:
        """As by the model's `zero_grad`. A pass may also leave zeros, so they count only if
        something has written to a gradient since."""
        written = any(
            param.grad is not None and _write_count(param.grad) != count
            for param, count in self._after_pass.items()
        )
        return all(
            param.grad is None or (written and is_zero(param.grad))
            for param in self.gradients.parameters
        )

    def _arrived(self, param: Tensor) -> None:
        if not self.gradients.is_active or param.grad is None:
            return
        with self._lock:
            if is_sharded(param):
                self._note_new_shard(param)
            if param in self.gradients.pending:
                shared = self.gradients.accumulation.global_batch
                option = "global_batch_count_per_step" if shared else "backward_passes_per_step"
                self.gradients.pending.refuse(
                    param,
                    "backward() was called again after the gradients had been exchanged, with no "
                    f"step() or zero_grad() between. To accumulate, raise {option}, which gives "
                    f"this worker {self.passes_per_step}",
                )
                return
            self.gradients.exchanged = False
            self._used_by.clear()
            self.gradients.note_scaler()
            self._coordinator.in_pass(self.gradients.group)
            parameter = self.gradients.parameters[param]
            self._arrivals[parameter] += 1
            if self._count + 1 >= self.passes_per_step and self._is_whole(parameter):
                self._start(parameter, self._count + 1)
                if is_sharded(param):  # or FSDP might add to it while it is exchanged
                    param.grad = None

    def _note_new_shard(self, param: Tensor) -> None:
        """FSDP runs no hook before it accumulates. But a new tensor shows that there was none."""
        gradient, last = param.grad, self._shards.get(param)
        assert gradient is not None
        self._shards[param] = weakref.ref(gradient)
        if last is None or last() is not gradient:
            param.grad = None
            self._arriving(param)
            param.grad = gradient

    def _is_whole(self, parameter: TorchParameter) -> bool:
        """Under reentrant checkpointing a shared weight's gradient comes in parts. A part that
        comes late travels alone and misses the momentum, so there the first pass only counts."""
        if parameter in self.gradients.begin().under_way:
            return False
        if parameter not in self._most_arrivals:
            is_own = parameter.tensor in self.gradients.updates
            return is_own or self.gradients.averaging.spec_of(parameter).mu is None
        return self._arrivals[parameter] == self._most_arrivals[parameter]

    def end_pass(self) -> bool:
        """Returns whether the exchange is due."""
        if not self._arrivals:
            return False
        self._count += 1
        for parameter, count in self._arrivals.items():
            self._most_arrivals[parameter] = max(count, self._most_arrivals.get(parameter, 0))
        param = next(iter(self._arrivals)).tensor
        self._after_pass = {} if param.grad is None else {param: _write_count(param.grad)}
        self._arrivals.clear()
        return self._count >= self.passes_per_step

    def _start(self, parameter: TorchParameter, passes: int) -> None:
        param = parameter.tensor
        self.gradients.pending.is_still_in_grad(param, trust_zeros=True)
        if (gradient := param.grad) is None:
            param.grad = gradient = torch.zeros_like(param)
        elif gradient.layout != torch.strided:
            param.grad = gradient = self.gradients.dense(gradient, self._sparse_as_dense)
        self.gradients.start(parameter, gradient, self._weight(passes))

    def _weight(self, passes: int) -> float:
        return self.gradients.accumulation.weight(self.gradients.rank_info, passes)

    def _is_fresh(self, parameter: TorchParameter) -> bool:
        gradient, applied = parameter.tensor.grad, self._after_step.get(parameter.tensor)
        if gradient is None or parameter.tensor in self.gradients.pending:
            return False
        return not applied or applied[1] != _write_count(gradient) or applied[0]() is not gradient

    def exchange(self, caller: Caller) -> None:
        """Exchanges what has not left yet, and waits. A worker that lacks a gradient which another
        has sends zeros."""
        under_way, parameters = self.gradients.begin().under_way, self.gradients.parameters.values()
        self._arrivals.clear()
        late = {
            parameter: parameter.tensor.grad
            for parameter, sent in under_way.items()
            if parameter.tensor.grad is not sent and parameter.tensor.grad is not None
        }
        own_passes = max(self._count, self.passes_per_step if under_way else 0)
        most_passes = self.gradients.accumulation.most_passes(self.gradients.rank_info)
        missing, (late_anywhere, reached, callers) = self.gradients.averaging.missing(
            [*parameters],
            (parameter in under_way or self._is_fresh(parameter) for parameter in parameters),
            (parameter in late for parameter in parameters),
            (own_passes > count for count in range(most_passes)),
            [caller == "backward", caller == "step"],
        )
        self._caught_up, self._count = all(callers), 0
        self._used_by.clear()
        passes, late_parts = sum(reached), {}
        for parameter in missing:
            self._start(parameter, passes)
        for each in compress(parameters, late_anywhere):
            part = (
                self.gradients.dense(late[each], True)
                if each in late
                else torch.zeros_like(each.tensor)
            )
            late_parts[each] = self.gradients.start_late_part(each, part, self._weight(passes))
        done = self.gradients.finish()
        for parameter, result in done.under_way.items():
            parameter.tensor.grad = result
        for parameter, work in late_parts.items():
            local(parameter.gradient().tensor).add_(local(work.wait()))


def _write_count(gradient: Tensor) -> int:
    """FSDP adds to a shard without its DTensor's knowing."""
    own = _compat.write_count(local(gradient)) if is_sharded(gradient) else 0
    return _compat.write_count(gradient) + own
