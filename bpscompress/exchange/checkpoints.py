"""`save_state` and `load_state`: all state goes to rank 0, or comes from it, a piece at a time."""

import hashlib
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .._errors import ConfigError, Error, PayloadError
from ..compression.partition import Partition
from ..transport.link import Bytes
from . import records
from .catalog import Catalog
from .checkpoint_file import NAME, Draft, Manifest, Stored
from .job import Job
from .operations import Transfer, server_load
from .records import Held
from .signature import COLLECT, DEAL, LOAD, SAVE, Signature

_PIECE_BYTES = 4 << 20  # of all workers together
_LANES = 4  # pieces under way at once. Each lane is a name, since a name's calls take turns
_MOST_UNDER_WAY = 256

_ERRORS = {kind.__name__: kind for kind in (Error, ConfigError, PayloadError)}


def save(job: Job, folder: Any) -> None:
    with job.at_rest() as catalog, ExitStack() as stack:
        catalog.report_unclaimed()
        states = catalog.states()
        manifest = Manifest(job.place.size, [held for held, _ in states], job.notes)
        encoded = manifest.encode()
        digests = job.gather_objects(hashlib.sha256(encoded).digest(), "save_state()")
        if len(set(digests)) > 1:
            raise ConfigError(
                f"cannot save: worker {next(r for r, d in enumerate(digests) if d != digests[0])} "
                "has not exchanged the same tensors as worker 0"
            )
        draft, problem = None, None
        if job.place.rank == 0:
            try:
                draft = Draft(_path(folder), encoded)
                stack.callback(draft.close)
            except (OSError, ConfigError) as error:
                problem = _not_saved(folder, error)
        _agree(job, "save_state()", problem)

        pieces = (
            piece
            for held, each in states
            for state, form in zip(each, held.forms(on_server=False), strict=True)
            for piece in records.pack(state, form)
        )
        _collect(job, pieces, manifest.size(on_server=False), draft)
        offset = manifest.workers * manifest.size(on_server=False)
        for fetched in _run(job, (_fetch(catalog, held) for held in manifest.tensors)):
            for record in fetched.results if draft else ():
                assert draft is not None
                draft.write(offset, record)
                offset += len(record)
        if draft:
            try:
                draft.commit()
            except OSError as error:
                problem = _not_saved(folder, error)
        _agree(job, "save_state()", problem)


def load(job: Job, folder: Any) -> None:
    with job.at_rest() as catalog, ExitStack() as stack:
        source = None
        problem: Error | None = None
        if job.place.rank == 0:
            try:
                source = _Resized(stack.enter_context(Stored.open(_path(folder))), job.place.size)
            except FileNotFoundError:
                problem = ConfigError(f"there is no checkpoint in {folder}: it has no {NAME}")
            except (OSError, Error) as error:
                problem = _not_loaded(folder, error)
        _agree(job, "load_state()", problem)
        word = source and (str(folder), source.stored.encoded)
        ((folder, encoded),) = job.gather_objects(word, "load_state()", 0)
        try:
            manifest = Manifest.decode(encoded)
            for declare in filter(None, (each() for each in job.before_loading)):
                declare()
            if difference := next(filter(None, map(catalog.difference, manifest.tensors)), None):
                raise ConfigError(difference)
        except Error as error:
            problem = _not_loaded(folder, error)
        _agree(job, "load_state()", problem)

        # From here on the state changes, so a read that fails has to end the job.
        try:
            forms = [held.forms(on_server=False) for held in manifest.tensors]
            pieces = _deal(job, source, manifest.size(on_server=False))
            received = records.recut(pieces, [form.size for each in forms for form in each])
            states = [[records.unpack(next(received), form) for form in each] for each in forms]
            names = {held.layout.name for held in manifest.tensors}
            stale = [held for held, _ in catalog.states() if held.layout.name not in names]
            deque(_run(job, (_for_servers(LOAD, held, catalog.kernels) for held in stale)), 0)
            installs = (
                _for_servers(LOAD, held, catalog.kernels, source.of_servers(held) if source else ())
                for held in manifest.tensors
            )
            deque(_run(job, installs), 0)
        except OSError as error:
            job.fail(f"could not read the checkpoint in {folder} to its end: {error}")
        catalog.restore(list(zip(manifest.tensors, states, strict=True)), folder)
        job.notes = manifest.notes
        job.loads += 1


class _Resized:
    """A checkpoint's records, as a job of this size needs them.

    With another number of workers, each gets an equal share of the sums. Where the result is then
    divided by the new size in place of the old, the sums grow to match.
    """

    def __init__(self, stored: Stored, workers: int) -> None:
        self.stored, self._new, self._old = stored, workers, stored.manifest.workers
        self._stride = stored.manifest.size(on_server=False)
        self._next_of_servers = self._old * self._stride

    def of_workers(self, sizes: list[int]) -> Iterator[list[bytearray]]:
        """Every worker's next bytes, for each size."""
        if self._new != self._old:
            yield from ([piece] * self._new for piece in records.recut(self._shares(), sizes))
            return
        offset = 0
        for size in sizes:
            yield [
                self.stored.read(rank * self._stride + offset, size) for rank in range(self._new)
            ]
            offset += size

    def of_servers(self, held: Held) -> Iterator[bytearray]:
        """For each tensor in turn."""
        # Without a codec the server has divided already.
        grows = held.average and held.layout.spec.compressor != "none" and self._new != self._old
        for form in held.forms(on_server=True):
            record = self.stored.read(self._next_of_servers, form.size)
            self._next_of_servers += form.size
            yield records.merge([record], self._old / self._new) if grows else record

    def _shares(self) -> Iterator[memoryview]:
        offset = 0
        for held in self.stored.manifest.tensors:
            for form in held.forms(on_server=False):
                starts = range(offset, self._old * self._stride, self._stride)
                each = (self.stored.read(start, form.size) for start in starts)
                yield memoryview(records.merge(each, self._old if held.average else self._new))
                offset += form.size


def _collect(job: Job, pieces: Iterable[Bytes], length: int, draft: Draft | None) -> None:
    """Writes every worker's `length` bytes, in rank order."""
    sizes = _sizes(length, job.place.size)

    def transfers() -> Iterator[Transfer]:
        for number, piece in enumerate(records.recut(pieces, sizes)):
            if draft:
                draft.write(number * sizes[0], piece)
            yield _for_workers(COLLECT, number, b"" if draft else memoryview(piece))

    for number, collected in enumerate(_run(job, transfers())):
        others, size = collected.results[0], sizes[number]
        for rank in range(1, job.place.size) if draft else ():
            assert draft is not None
            draft.write(rank * length + number * sizes[0], others[(rank - 1) * size : rank * size])


def _deal(job: Job, source: _Resized | None, length: int) -> Iterator[Bytes]:
    """This worker's `length` bytes, in pieces."""
    sizes = _sizes(length, job.place.size)
    if source is None:
        transfers = (_for_workers(DEAL, number, b"") for number in range(len(sizes)))
        yield from (dealt.results[0] for dealt in _run(job, transfers))
        return
    own: deque[bytearray] = deque()

    def deals() -> Iterator[Transfer]:
        for number, (first, *others) in enumerate(source.of_workers(sizes)):
            own.append(first)
            yield _for_workers(DEAL, number, b"".join(others))

    yield from (memoryview(own.popleft()) for _ in _run(job, deals()))


def _sizes(length: int, workers: int) -> list[int]:
    step = max(_PIECE_BYTES // workers, 16384)
    return [min(step, length - start) for start in range(0, length, step)]


def _for_workers(call: str, number: int, push: Bytes) -> Transfer:
    root = 0 if call == DEAL else None
    signature = Signature(f"{call}({number % _LANES})", call, "uint8", (), 1, root=root)
    return Transfer(signature, [push], [_PIECE_BYTES], _PIECE_BYTES)


def _for_servers(call: str, held: Held, kernels: str, pushes: Iterable[bytearray] = ()) -> Transfer:
    """Runs under the tensor's own name, which leads to the servers that have its partitions."""
    layout = held.layout
    form = layout.dtype.name, (layout.size,), layout.step * layout.dtype.itemsize
    signature = Signature(layout.name, call, *form, spec=str(layout.spec))
    partitions = [Partition(layout, index, kernels) for index in range(layout.count)]
    loads = [server_load(each.payload_size, each.nbytes) for each in partitions]
    bodies: list[Bytes] = [memoryview(push) for push in pushes] or [b""] * layout.count
    return Transfer(signature, bodies, loads, held.size(on_server=True))


def _fetch(catalog: Catalog, held: Held) -> Transfer:
    transfer = _for_servers(SAVE, held, catalog.kernels)
    transfer.history = catalog.history(held.layout.name)
    return transfer


def _run(job: Job, transfers: Iterable[Transfer]) -> Iterator[Transfer]:
    """Yields them in order as they end, with few enough under way to bound the memory."""
    under_way: deque[Transfer] = deque()
    for transfer in transfers:
        job.submit(transfer)
        under_way.append(transfer)
        while len(under_way) > _MOST_UNDER_WAY or (
            sum(each.size for each in under_way) >= _LANES * _PIECE_BYTES
        ):
            job.wait(under_way[0])
            yield under_way.popleft()
    for transfer in under_way:
        job.wait(transfer)
        yield transfer


def _agree(job: Job, name: str, problem: Error | None) -> None:
    """Raises on every worker, if any has a problem."""
    word = problem and (type(problem).__name__, str(problem))
    for kind, text in filter(None, job.gather_objects(word, name)):
        raise _ERRORS.get(kind, Error)(text)


def _path(folder: Any) -> Path:
    if isinstance(folder, str | bytes | os.PathLike):
        text = os.fsdecode(folder)
        if text and "\0" not in text:
            return Path(text)
    raise ConfigError(f"{folder!r} is not the path of a folder")


def _not_saved(folder: Any, error: Exception) -> Error:
    kind = ConfigError if isinstance(error, ConfigError) else Error
    return kind(f"cannot save a checkpoint in {folder}: {error}. Any that it held is unchanged")


def _not_loaded(folder: Any, error: Exception) -> Error:
    kind = type(error) if isinstance(error, Error) else ConfigError
    return kind(f"cannot load the checkpoint {os.path.join(str(folder), NAME)}: {error}")
