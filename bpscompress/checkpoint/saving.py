"""`save_state`: every worker writes its own part, or sends it to rank 0 if it cannot."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from .._errors import ConfigError, Error
from ..compression.partition import Array
from ..compression.state import State
from ..exchange import wire
from ..exchange.engine import Engine
from ..exchange.meetings import Meeting
from ..exchange.members import prefix_of
from ..exchange.operations import Sum
from ..exchange.records import StateLayout
from ..exchange.signature import SAVE
from . import arrays, files
from .arrays import Arrays
from .contents import Contents, Kind, Span, file_name
from .manifest import Manifest
from .registry import Registry
from .transfers import Routes, agree


def save(registry: Registry, folder: object) -> None:
    engine = registry.engine
    engine.check()
    engine.catalog.report_unused()
    registry.before_saving.run()
    engine.meet("save_state", partial(_save, engine, folder, registry.arrays()))


class _Snapshot:
    """One name's state, without any round that is tentative or has been withdrawn."""

    def __init__(self, tensor: StateLayout, states: list[State], withdrawn: Sum | None) -> None:
        self.tensor, self._states, self._withdrawn = tensor, states, withdrawn

    @property
    def round(self) -> int:
        if self._withdrawn and not self._withdrawn.trial:
            return self._withdrawn.round_before
        return self._states[0].kept.round

    @property
    def is_tentative(self) -> bool:
        return not self._withdrawn and self._states[0].is_tentative

    def keep(self) -> None:
        if (before := self._states[0].before) and before.trial and self.is_tentative:
            before.trial.kept = True

    def states(self) -> Iterator[State]:
        kept = (state.kept for state in self._states)
        return self._withdrawn.states_before() if self._withdrawn else kept


def _snapshots(engine: Engine, meeting: Meeting) -> dict[str, _Snapshot]:
    """Of the same names and rounds on all members of a group. A round counts if any has kept it."""
    pushed = {x.signature.name: x for x in meeting.withdrawn if isinstance(x, Sum) and x.pushed}
    found = {
        tensor.layout.name: _Snapshot(tensor, states, pushed.get(tensor.layout.name))
        for tensor, states in engine.catalog.states()
    }

    def disagreement(with_rounds: bool) -> str | None:
        by_group: dict[str, bytes] = {}
        for name, each in ((name, each) for name, each in found.items() if each.round):
            text = Manifest(0, [replace(each.tensor, average=False)]).encode()
            text += b"%d" % each.round * with_rounds + by_group.get(prefix_of(name), b"")
            by_group[prefix_of(name)] = hashlib.sha256(text).digest()
        everyone = meeting.gather(by_group)
        for group in sorted({group for digests in everyone for group in digests}):
            first, *others = engine.members(group)
            for rank in (x for x in others if everyone[x].get(group) != everyone[first].get(group)):
                return f"worker {rank} has not exchanged the same tensors as worker {first}"
        return None

    if disagreement(with_rounds=True):
        rounds = meeting.gather({name: each.round for name, each in found.items()})
        for name, each in found.items():
            if any(theirs.get(name, 0) > each.round for theirs in rounds):
                each.keep()
        if problem := disagreement(with_rounds=False):
            raise ConfigError(f"cannot save: {problem}")
    return {name: each for name, each in found.items() if each.round}


def _contents(
    engine: Engine, meeting: Meeting, snapshots: dict[str, _Snapshot], own: Arrays
) -> Contents:
    led = [x.tensor for name, x in snapshots.items() if engine.members(name)[0] == engine.rank]
    own_bytes = {name: sum(np.asarray(x).nbytes for x in own[name].values()) for name in own}
    tensors: list[StateLayout] = []
    array_bytes: dict[str, int] = {}
    for manifest, theirs in meeting.gather((Manifest(1, led).encode(), own_bytes)):
        tensors += Manifest.decode(manifest).tensors
        array_bytes |= theirs
    return Contents.of(engine.size, sorted(tensors, key=lambda x: x.layout.name), array_bytes)


def _save(engine: Engine, folder: object, own: Arrays, meeting: Meeting) -> None:
    snapshots = _snapshots(engine, meeting)
    contents = _contents(engine, meeting, snapshots, own)
    with ExitStack() as stack:
        writer, problem = None, None
        try:
            arrays.check(own)
            if engine.rank == 0:
                writer = files.Writer.begin(files.as_path(folder))
                stack.callback(writer.discard_if_unfinished)
        except (OSError, ConfigError) as error:
            problem = _not_saved(folder, error)
        agree(meeting, problem)
        given, parts = meeting.from_rank_0((str(folder), str(writer.parts)) if writer else None)
        seen = None if writer else files.find_parts(parts, folder, files.UNFINISHED)
        if seen and os.access(seen.parent, os.W_OK):
            writer = files.Writer(seen)

        _Saving(engine, meeting, writer).write(contents, snapshots, own)
        agree(meeting, _not_saved(given, writer.error) if writer and writer.error else None)
        for digests in meeting.gather(writer.digests if writer else {}):
            contents.files |= digests
        if writer and engine.rank == 0:
            try:
                writer.commit(replace(contents, parts=writer.parts.name))
            except OSError as error:
                problem = _not_saved(folder, error)
        agree(meeting, problem)


class _Saving:
    def __init__(self, engine: Engine, meeting: Meeting, writer: files.Writer | None) -> None:
        self._engine, self._meeting, self._writer = engine, meeting, writer
        self._routes = Routes(engine, meeting, writer is not None)

    def write(self, contents: Contents, snapshots: dict[str, _Snapshot], own: Arrays) -> None:
        self._routes.place(contents.tensors)
        states = {name: each.states() for name, each in snapshots.items()}
        for number, batch in enumerate(contents.batches()):
            spans = self._routes.own(batch)
            self._store("servers", number, self._fetch(spans, snapshots))
            self._store("worker", number, {x.name: _records(x, states[x.name]) for x in spans})
        for number, names in enumerate(contents.arrays):
            self._store("arrays", number, {name: own[name] for name in names if name in own})

    def _fetch(self, spans: list[Span], snapshots: dict[str, _Snapshot]) -> Arrays:
        """The servers' records that this worker carries."""
        routes, rank, transfers = self._routes, self._engine.rank, []
        for span in spans:
            asks = [b"?" * (routes.carrier(span.name, index) == rank) for index in span.partitions]
            transfers.append(transfer := routes.transfer(SAVE, span, asks))
            transfer.flags = wire.TAKES_BACK * snapshots[span.name].is_tentative
            unsent = self._engine.catalog.unsent(span.name) or {}
            transfer.restores = {
                index: unsent[index] for index in span.partitions if index in unsent
            }
        routes.run(transfers)
        found: Arrays = {}
        for span, transfer in zip(spans, transfers, strict=True):
            for index, record in zip(span.partitions, transfer.results, strict=True):
                if record:
                    found.setdefault(span.name, {})[str(index)] = np.frombuffer(record, np.uint8)
        return found

    def _store(self, kind: Kind, batch: int, own: Arrays) -> None:
        rank, data = self._engine.rank, arrays.encode(own) if own else b""
        if self._writer is None:
            self._meeting.send(data, 0)
            return
        if data:
            self._writer.write(file_name(kind, rank, batch), data)
        for sender in self._routes.remote if rank == 0 else ():
            if theirs := self._meeting.receive(sender):
                self._writer.write(file_name(kind, sender, batch), theirs)


def _records(span: Span, states: Iterator[State]) -> dict[str, Array]:
    layouts = {
        index: span.tensor.record_layout(index, on_server=False) for index in span.partitions
    }
    return {str(i): np.frombuffer(x.record_of(next(states)), np.uint8) for i, x in layouts.items()}


def _not_saved(folder: object, error: Exception) -> Error:
    kind = ConfigError if isinstance(error, ConfigError) else Error
    return kind(f"cannot save a checkpoint in {folder}: {error}. Any that it held is unchanged")
