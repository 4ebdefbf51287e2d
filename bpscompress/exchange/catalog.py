"""What a worker knows about each name: its declared spec, and its partitions with their state."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from .. import _limits
from .._errors import ConfigError
from .._log import listed, log
from ..compression.partition import Layout, Partition, choose_kernels
from ..compression.spec import PLAIN, Spec, warn
from ..compression.state import State, TentativeRound
from ..compression.threshold import lowered_threshold
from ..settings import Settings
from ..transport.link import Bytes
from . import records
from .operations import Sum
from .records import StateLayout
from .signature import SUM, Signature

TensorMetadata = tuple[np.dtype[np.generic], tuple[int, ...]]  # a tensor's type and shape


@dataclass(frozen=True)
class Plan:
    made_for: tuple[TensorMetadata, bool]
    signature: Signature
    partitions: list[Partition]


class Catalog:
    def __init__(self, settings: Settings) -> None:
        self.kernels = choose_kernels(settings.compute.kernels)
        self._settings = settings
        self._specs: dict[str, Spec] = {}
        self._plans: dict[str, Plan] = {}
        self._cautions: set[str] = set()
        self._sizes: dict[str, int] = {}  # those that a front end knows beforehand
        self._loaded: dict[str, tuple[StateLayout, list[State]]] = {}  # until their first exchange
        self._checkpointed: set[str] = set()  # by `load_state`, with no exchange since
        self._restores: dict[str, dict[int, Bytes]] = {}  # for the servers, from `adopt`
        self._trials: dict[str, TentativeRound] = {}  # for those whose latest call is tentative
        self._when_kept: dict[str, Callable[[], None]] = {}
        self._to_report = 0  # how many were loaded, on rank 0, until the log has named the rest
        self._from_zero: str | None = None  # why a name without state may be a surprise

    def spec(self, name: str) -> Spec:
        return self._specs.get(name, PLAIN)

    def declared(self) -> list[str]:
        return list(self._specs)

    def applied(self, name: str) -> Spec:
        return plan.signature.layout.spec if (plan := self._plans.get(name)) else PLAIN

    def foreseen(self, name: str, metadata: TensorMetadata | None) -> Spec:
        return self.as_applied(self.spec(name), metadata) if metadata else self.spec(name)

    def as_applied(self, spec: Spec, metadata: TensorMetadata) -> Spec:
        if spec.factorizes(*metadata, threshold := self._settings.min_compress_bytes):
            return spec
        return spec.applied_to(metadata[0], math.prod(metadata[1]), threshold)

    def threshold_for(self, sizes: Sequence[int]) -> int | None:
        """The `min_bytes` for a model whose tensors have so many bytes, if not the job's."""
        usual, is_chosen = self._settings.min_compress_bytes, self._settings.chose_threshold
        return None if is_chosen else lowered_threshold(sizes, usual)

    def declare(self, name: str, spec: Spec, revise: bool, size: int | None) -> None:
        """With `revise`, a name that has not been exchanged yet may get another spec."""
        known = self.spec(name)
        if known not in (spec, PLAIN) and not (revise and name not in self._plans):
            raise ConfigError(
                f"{name}: already declared as '{known}', so it cannot become '{spec}'; "
                "use another name"
            )
        if (caution := spec.caution()) and caution not in self._cautions:
            self._cautions.add(caution)
            warn(caution)
        if spec != known:
            self._plans.pop(name, None)
        self._specs[name] = PLAIN if spec == PLAIN else spec  # callers compare by identity
        if size:
            self._sizes[name] = size

    def plan(
        self, name: str, metadata: TensorMetadata, average: bool, is_new: bool = False
    ) -> Plan:
        """A name that `is_new` to the job may never come again, so its plan is not kept."""
        old = self._plans.get(name)
        if old and old.made_for == (metadata, average):
            return old
        dtype, shape = metadata
        _limits.check_size(name, shape, dtype.itemsize, self._settings.partition_bytes)
        signature = Signature(
            name,
            SUM,
            dtype.name,
            shape,
            self._settings.partition_bytes,
            self.spec(name).threshold(self._settings.min_compress_bytes),
            str(self.spec(name)),
            average,
        )
        layout = signature.layout
        rank = self._settings.rank_info.rank
        partitions = [Partition(layout, i, self.kernels, rank) for i in range(layout.count)]
        if old and self.spec(name) != PLAIN:
            was = old.signature.layout
            has_state = layout.spec != PLAIN
            if (was.size, was.spec) != (layout.size, layout.spec) or (
                has_state and was.step != layout.step
            ):
                raise ConfigError(
                    f"{name}: it is compressed as {was.size} {was.dtype}, and cannot become "
                    f"{layout.size} {layout.dtype}; use another name"
                )
            for partition, before in zip(partitions, old.partitions, strict=has_state):
                partition.state = before.state
        elif name in self._loaded:
            tensor, states = self._loaded[name]
            difference = tensor.difference(layout)
            if difference and (name in self._checkpointed or tensor.layout.size != layout.size):
                raise ConfigError(f"the checkpoint that was loaded does not fit: {difference}")
            self._install(partitions, layout, tensor, states)
        elif self._from_zero and (layout.spec.ef or layout.spec.mu is not None):
            log.warning("%r starts with no residual or momentum: %s", name, self._from_zero)
            self._from_zero = None
        plan = Plan((metadata, average), signature, partitions)
        if not is_new or name in self._specs or name in self._loaded:
            self._plans[name] = plan
            self._loaded.pop(name, None)  # only now, so that an interrupt cannot lose it
        return plan

    def next_round(self, operation: Sum, tentative: bool) -> None:
        """For a name that has state."""
        name = operation.signature.name
        self._checkpointed.discard(name)
        self._trials[name] = trial = TentativeRound()
        operation.build_on_state(trial if tentative else None, self._restores)

    def next_encoded_round(self, name: str) -> dict[str, dict[int, Bytes]]:
        """Returns, by name, the records that the servers are to go on from."""
        self._checkpointed.discard(name)
        return self._restores

    def keep(self, name: str) -> None:
        if trial := self._trials.get(name):
            trial.kept = True
        if then := self._when_kept.pop(name, None):
            then()

    def try_round(self, name: str, when_kept: Callable[[], None]) -> TentativeRound:
        self._trials[name], self._when_kept[name] = TentativeRound(), when_kept
        return self._trials[name]

    def extend(self, name: str) -> None:
        if trial := self._trials.get(name):
            trial.extended = True

    def unsent(self, name: str) -> dict[int, Bytes] | None:
        """The records that the servers are to go on from, by partition."""
        return self._restores.get(name)

    def state_of(self, name: str) -> tuple[StateLayout, list[State]] | None:
        plan = self._plans.get(name)
        if plan and (layout := plan.signature.layout).spec != PLAIN:
            return StateLayout(layout, plan.signature.average), [
                each.state for each in plan.partitions
            ]
        return self._loaded.get(name)

    def names(self) -> list[str]:
        """Those that may have state."""
        return sorted({*self._loaded, *self._plans})

    def states(self) -> list[tuple[StateLayout, list[State]]]:
        """All that is remembered between rounds, by name."""
        return [*filter(None, map(self.state_of, self.names()))]

    def is_checkpointed(self, name: str) -> bool:
        return name in self._checkpointed

    def size_of(self, name: str) -> int | None:
        plan = self._plans.get(name)
        return plan.signature.layout.size if plan else self._sizes.get(name)

    def adopt(
        self, tensor: StateLayout, states: list[State], for_servers: dict[int, Bytes]
    ) -> None:
        """Replaces one name's state with what one worker saved, under whatever settings. The
        servers follow at the next call."""
        name = tensor.layout.name
        self._restores[name], self._loaded[name] = for_servers, (tensor, states)
        if plan := self._plans.get(name):
            self._install(plan.partitions, plan.signature.layout, tensor, states)
            del self._loaded[name]

    def set_round(self, name: str, round: int) -> None:
        """For a name whose payloads the caller makes. The servers follow at the next call."""
        if found := self.state_of(name):
            states = [State(round) for _ in found[1]]
            self.adopt(found[0], states, dict(enumerate(map(records.counters, states))))

    def report_unused(self) -> None:
        """Once some loaded names are in use, those that are not may be a sign of a mix-up."""
        if 0 < len(self._loaded) < self._to_report:
            self._to_report = 0
            log.warning(
                "the state that was loaded for %s has not been used. Are the trainers made in the "
                "same order as before?",
                listed(map(repr, self._loaded), 3),
            )

    def difference(self, tensor: StateLayout) -> str | None:
        """Why that state does not fit, as far as is known before the name's next exchange."""
        saved = tensor.layout
        if plan := self._plans.get(saved.name):
            return tensor.difference(plan.signature.layout)
        size = self._sizes.get(saved.name, saved.size)
        spec = self._specs.get(saved.name, saved.spec)
        # A later declaration may bring a threshold of its own.
        if saved.name in self._specs or self._settings.chose_threshold:
            spec = spec.applied_to(saved.dtype, size, self._settings.min_compress_bytes)
        step = self._settings.partition_bytes
        return tensor.difference(Layout(saved.name, spec, saved.dtype, size, step))

    def restore(
        self,
        tensors: Iterable[tuple[StateLayout, Iterable[State]]],
        folder: str,
        queued: Container[str],
    ) -> None:
        """Replaces all state, a partition at a time. Each tensor must have passed `difference`.
        `queued` has the names whose calls will go on from the new state."""
        self._loaded, self._checkpointed = {}, set()
        self._restores.clear()
        for tensor, states in tensors:
            name = tensor.layout.name
            self._checkpointed.add(name)
            if plan := self._plans.get(name):
                partitions = self.plan(name, plan.made_for[0], tensor.average).partitions
                for partition, state in zip(partitions, states, strict=True):
                    partition.load(state)
            else:
                self._loaded[name] = tensor, list(states)
        for name, plan in list(self._plans.items()):
            if name not in self._checkpointed and plan.signature.layout.spec != PLAIN:
                for partition in plan.partitions:
                    partition.load(State())
                if name not in queued:
                    del self._plans[name]
        self._from_zero = None
        if self._settings.rank_info.rank == 0:
            self._to_report = len(self._checkpointed)
            self._from_zero = f"the checkpoint in {folder} does not have that name"

    def resume(self, settings: Settings) -> None:
        """Keeps the declarations alone, since the servers' share of the state has gone."""
        if self.states():
            self._from_zero = "none outlasts suspend(); use save_state() and load_state() around it"
        self.kernels, self._settings = choose_kernels(settings.compute.kernels), settings
        self._plans, self._loaded = {}, {}
        self._checkpointed, self._restores, self._trials = set(), {}, {}

    def _install(
        self,
        partitions: list[Partition],
        layout: Layout,
        tensor: StateLayout,
        states: list[State],
    ) -> None:
        name, states = layout.name, records.refitted(tensor, states, layout)
        for partition, state in zip(partitions, states, strict=True):
            partition.state = state
        if tensor.difference(layout):  # the servers' records do not fit
            counter = records.counters(states[0])
            self._restores[name] = dict.fromkeys(range(layout.count), counter)
