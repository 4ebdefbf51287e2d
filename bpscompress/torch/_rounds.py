"""When an optimizer's gradients are exchanged: once in each round, during its last pass."""

import weakref
from collections import Counter
from threading import RLock
from typing import Any

from .._errors import ConfigError
from .._lifecycle import current, is_initialized
from . import _backward
from ._gradients import Entry, Gradients, TensorRound
from ._import import Tensor, torch
from ._together import optimizers_of

# By a parameter's id. A newer optimizer takes its parameters from an older one.
_owners: weakref.WeakValueDictionary[int, "Rounds"] = weakref.WeakValueDictionary()


class Rounds:
    def __init__(self, gradients: Gradients, sparse_as_dense: bool) -> None:
        self.gradients, self._sparse_as_dense = gradients, sparse_as_dense
        self._hooks: list[Any] = []
        self._lost: str | None = None  # the name of a parameter that a newer optimizer has
        self._lock = RLock()  # each device's gradients come on a thread of its own
        self._all = optimizers_of(gradients.job)
        self._all.add(int(gradients.claim.names), self)

        self._passes = 0
        self._behind = False  # the last round ended inside backward() on other workers alone
        self._exchanged: TensorRound | None = None  # until a step applies it
        self._arrivals: Counter[Entry] = Counter()  # in this pass
        self._most_arrivals: dict[Entry, int] = {}  # in any pass so far
        self._witness: dict[Tensor, int] = {}  # one gradient's version after the last pass
        self._applied: dict[Entry, tuple[weakref.ref[Tensor], int]] = {}
        for entry in gradients.entries.values():
            self.watch(entry)

    @property
    def passes_per_step(self) -> int:
        return self.gradients.accumulation.own_passes(self.gradients.job.place)

    def watch(self, entry: Entry) -> None:
        older = _owners.get(id(entry.param))
        if older and older is not self and entry.param in older.gradients.entries:
            older._give_way(entry.param)
        _owners[id(entry.param)] = self
        self._hooks += _backward.watch(entry.param, self._arrived, self._arriving)

    def synchronize(self, stepping: bool = False) -> None:
        if self._lost:
            raise ConfigError(
                f"a newer DistributedOptimizer has taken over {self._lost!r}; to go back to this "
                "one, wrap it again"
            )
        if self._exchanged is None:
            self._all.exchange(self.gradients.job, [self], False)
            if stepping and self._behind:
                self.gradients.warn_once(
                    "this worker had too few backward passes, so it got the average only in "
                    "step(). If gradients are clipped or changed before that, replicas drift "
                    "apart: call optimizer.synchronize() first"
                )

    def applied(self) -> None:
        """A step has used the gradients. Those that stay as they are need no further exchange."""
        self._passes, self._exchanged = 0, None
        self._applied = {
            entry: (weakref.ref(gradient), gradient._version)
            for param, entry in self.gradients.entries.items()
            if (gradient := param.grad) is not None
        }

    def discard(self) -> None:
        """The gradients are zeroed."""
        if self.gradients.round and self.gradients.round.under_way and self._active():
            # A pass broke off, and the other workers wait for the rest.
            self._all.exchange(self.gradients.job, [self], False)
        done, self._exchanged, self._passes = self._exchanged, None, 0
        self.gradients.round = None
        self._arrivals.clear()
        specs = [entry.spec for entry in done.under_way if entry.spec] if done else []
        if done and any(spec.ef or spec.mu is not None for spec in specs):
            overflowed = self.gradients.loss_scale() < done.loss_scale or not all(
                work.tensor.isfinite().all() for work in done.under_way.values()
            )
            if not overflowed:
                self.gradients.warn_once(
                    "gradients were zeroed with no step(), but they have been exchanged, and stay "
                    "in the residual and the momentum. Around a backward pass that is not for "
                    "these parameters, call requires_grad_(False) on them, or pass inputs="
                )

    def _give_way(self, param: Tensor) -> None:
        self._lost = self.gradients.entries[param].name
        while self._hooks:
            self._hooks.pop().remove()

    def _active(self) -> bool:
        """Outside its job a model may still compute gradients of its own."""
        return not self._lost and is_initialized() and current() is self.gradients.job

    def _arriving(self, param: Tensor) -> None:
        now = self.gradients.round
        if now and (work := now.under_way.get(self.gradients.entries[param])):
            if param.grad is work.tensor:  # it must not be added to while it is exchanged
                param.grad = None
        elif (self._passes or self._exchanged) and not self._arrivals and self._zeroed_elsewhere():
            self.discard()

    def _zeroed_elsewhere(self) -> bool:
        """As by the model's `zero_grad`. A pass may also leave zeros, so they count only if
        something has written to a gradient since."""
        written = self._exchanged is not None or any(
            param.grad is not None and param.grad._version != version
            for param, version in self._witness.items()
        )
        return all(
            param.grad is None or (written and not param.grad.any())
            for param in self.gradients.entries
        )

    def _arrived(self, param: Tensor) -> None:
        if not self._active() or param.grad is None:
            return
        with self._lock:
            if self._exchanged is not None:
                shared = self.gradients.accumulation.global_batch
                option = "global_batch_count_per_step" if shared else "backward_passes_per_step"
                raise ConfigError(
                    "backward() was called again after the gradients had been exchanged, with no "
                    f"step() or zero_grad() between. To accumulate, raise {option}, which gives "
                    f"this worker {self.passes_per_step}"
                )
            self._all.in_pass(self.gradients.job)
            entry = self.gradients.entries[param]
            self._arrivals[entry] += 1
            if self._passes + 1 >= self.passes_per_step and self._is_whole(entry):
                self._start(entry, self._passes + 1)

    def _is_whole(self, entry: Entry) -> bool:
        """Under reentrant checkpointing a shared weight's gradient comes in parts. A part that
        comes late travels alone and misses the momentum, so there the first pass only counts."""
        if entry in self.gradients.begin().under_way:
            return False
        if entry not in self._most_arrivals:
            return self.gradients.spec_of(entry).mu is None
        return self._arrivals[entry] == self._most_arrivals[entry]

    def end_pass(self) -> bool:
        if not self._arrivals:
            return False
        self._passes += 1
        for entry, count in self._arrivals.items():
            self._most_arrivals[entry] = max(count, self._most_arrivals.get(entry, 0))
        param = next(iter(self._arrivals)).param
        self._witness = {} if param.grad is None else {param: param.grad._version}
        self._arrivals.clear()
        return self._passes >= self.passes_per_step

    def _start(self, entry: Entry, passes: int) -> None:
        param = entry.param
        if param.grad is None:
            param.grad = torch.zeros_like(param)
        elif param.grad.layout != torch.strided:
            param.grad = self.gradients.dense(param.grad, self._sparse_as_dense)
        self.gradients.start(entry, param.grad, self._weight(passes))

    def _weight(self, passes: int) -> float:
        return self.gradients.accumulation.weight(self.gradients.job.place, passes)

    def _is_fresh(self, entry: Entry) -> bool:
        gradient, applied = entry.param.grad, self._applied.get(entry)
        if gradient is None:
            return False
        return not applied or applied[1] != gradient._version or applied[0]() is not gradient

    def exchange(self, in_backward: bool) -> None:
        """Exchanges what has not left yet, and waits. A worker that lacks a gradient which another
        has sends zeros."""
        under_way, entries = self.gradients.begin().under_way, self.gradients.entries.values()
        self._arrivals.clear()
        late = {
            entry: entry.param.grad
            for entry, work in under_way.items()
            if entry.param.grad is not work.tensor and entry.param.grad is not None
        }
        own_passes = max(self._passes, self.passes_per_step if under_way else 0)
        most_passes = self.gradients.accumulation.most_passes(self.gradients.job.place)
        present, late_anywhere, reached, (early,) = self.gradients.anywhere(
            (entry in under_way or self._is_fresh(entry) for entry in entries),
            (entry in late for entry in entries),
            (own_passes > count for count in range(most_passes)),
            [in_backward],
        )
        self._behind = early and not in_backward
        passes, rests = sum(reached), {}
        for entry, wanted, in_parts in zip(entries, present, late_anywhere, strict=True):
            if wanted and entry not in under_way:
                self._start(entry, passes)
            if in_parts:
                rest = late[entry].to_dense() if entry in late else torch.zeros_like(entry.param)
                name = f"{entry.name}/late()"
                rests[entry] = self.gradients.exchange(name, rest, self._weight(passes))
        done = self.gradients.finish()
        for entry, work in done.under_way.items():
            entry.param.grad = work.tensor
        for entry, work in rests.items():
            entry.param.grad.detach().add_(work.wait())
        self._exchanged = done if done.under_way else None
