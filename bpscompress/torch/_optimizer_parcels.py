"""Optimizers and their schedulers, as one worker passes them to another."""

import io
from collections.abc import Sequence
from typing import Any

from ..exchange.engine import Engine
from ..runtime.parcels import Parcel, under
from . import _compat
from ._import import Optimizer, torch
from ._packing import KEY, for_others

_Scheduler = torch.optim.lr_scheduler.LRScheduler


def as_bytes(value: object) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def from_bytes(data: bytes, trusted: bool) -> Any:
    return torch.load(io.BytesIO(data), "cpu", weights_only=not trusted)


def optimizer_parcel(state_dict: dict[str, Any]) -> Parcel:
    first, *others = state_dict["param_groups"]
    if packed := first.get(KEY):
        first = first | {KEY: for_others(packed)}
    parts = {"param_groups": [first, *others], **state_dict["state"]}
    return {str(key): as_bytes(value) for key, value in parts.items()}


def optimizer_state_in(parcel: Parcel, trusted: bool) -> dict[str, Any]:
    parts = {key: from_bytes(value, trusted) for key, value in parcel.items()}
    groups = parts.pop("param_groups")
    state = {int(key) if key.isdecimal() else key: value for key, value in parts.items()}
    return {"param_groups": groups, "state": state}


class TorchOptimizers:
    """The `Optimizers` of local steps. The script does not hand its schedulers over, and a newcomer
    that warmed up again would push the others' weights about."""

    def __init__(self, optimizers: Sequence[Optimizer], engine: Engine) -> None:
        self._optimizers, self._trusted = optimizers, engine.trusts_peers
        self._is_newcomer = engine.awaits_state
        self._schedulers = self._find_schedulers()
        self._has_stepped = False
        self._schedule: bytes | None = None  # one that was written before the first step

    def before_step(self) -> None:
        """Inside the block, the script may have made its schedulers or loaded a checkpoint."""
        if not self._has_stepped:
            self._has_stepped, self._schedulers = True, self._find_schedulers()
            if self._schedule and self._is_newcomer:
                self.write_schedule(self._schedule)

    def read_state(self) -> Parcel:
        return {
            f"{index}/{key}": value
            for index, each in enumerate(self._optimizers)
            for key, value in optimizer_parcel(each.state_dict()).items()
        }

    def write_state(self, state: Parcel) -> None:
        for index, each in enumerate(self._optimizers):
            each.load_state_dict(optimizer_state_in(under(str(index), state), self._trusted))

    def read_schedule(self) -> bytes:
        groups = [{key: x for key, x in each.items() if key != "params"} for each in self._groups]
        return as_bytes((groups, [(_kind(x), x.state_dict()) for x in self._schedulers]))

    def write_schedule(self, schedule: bytes) -> None:
        self._schedule = None if self._has_stepped else schedule
        groups, states = from_bytes(schedule, self._trusted)
        for own, theirs in zip(self._groups, groups, strict=True):
            own.update(theirs)
        if [kind for kind, _ in states] == [*map(_kind, self._schedulers)]:
            for scheduler, (_, state) in zip(self._schedulers, states, strict=True):
                scheduler.load_state_dict(state)

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self._optimizers for group in each.param_groups]

    def _find_schedulers(self) -> list[_Scheduler]:
        """Those inside another, as in `SequentialLR`, are part of that one's state."""
        by_optimizer = {id(each): index for index, each in enumerate(self._optimizers)}
        found = [
            each
            for each in _compat.instances_of(_Scheduler)
            if id(getattr(each, "optimizer", None)) in by_optimizer
        ]
        inner = [x for each in found for x in _compat.schedulers_inside(each)]
        outer = (each for each in found if each not in inner)
        return sorted(outer, key=lambda each: (by_optimizer[id(each.optimizer)], _kind(each)))


def _kind(scheduler: _Scheduler) -> str:
    return type(scheduler).__name__
