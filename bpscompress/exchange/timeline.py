"""BytePS's timeline: where each partition's time went, as a Chrome trace."""

import json
import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .._errors import ConfigError
from .._log import counted, log
from ..settings import Trace


@dataclass
class Marks:
    """One partition's way through one round, in `time.monotonic` of whoever took the time."""

    name: str
    step: int
    index: int
    server: int
    begun: float
    encode: tuple[float, float] | None = None
    # When the server had this push, when it had all, and when its kernel began and ended.
    at_server: tuple[float, ...] | None = None
    received: float = 0.0
    decode: tuple[float, float] | None = None

    def time(self, stage: str, work: Callable[[], None]) -> None:
        start = time.monotonic()
        work()
        setattr(self, stage, (start, time.monotonic()))


def prepare_folder(trace: Trace, local_rank: int) -> Path:
    return _writable(Path(trace.folder, str(local_rank)), "BYTEPS_TRACE_DIR")


def _writable(folder: Path, source: str) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"{source}: cannot create {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise ConfigError(f"{source}: cannot write in {folder}")
    return folder


class Timeline:
    """Only the pipeline's thread calls this."""

    def __init__(self, path: Path, trace: Trace | None) -> None:
        """Without a `trace` that has its steps, it has all."""
        self._path, self._trace = path, trace
        self._first = trace.first_step if trace else 1
        self._last = trace.last_step if trace else math.inf
        self._steps: Counter[str] = Counter()
        self._marks: list[Marks] = []
        self._written, self._past_the_end = 0, False

    @classmethod
    def of_job(cls, trace: Trace, local_rank: int) -> "Timeline":
        return cls(prepare_folder(trace, local_rank) / "comm.json", trace)

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "Timeline":
        if (file := Path(path).expanduser().absolute()).is_dir():
            raise ConfigError(f"start_timeline takes a file's path, but {path} is a folder")
        _writable(file.parent, "start_timeline")
        return cls(file, None)

    def begin(self, name: str, servers: list[int]) -> list[Marks] | None:
        """Counts a step of this name. Returns its partitions' marks if that step is traced."""
        self._steps[name] += 1
        step, now = self._steps[name], time.monotonic()
        self._past_the_end |= step > self._last
        if not self._first <= step <= self._last:
            return None
        marks = [Marks(name, step, index, server, now) for index, server in enumerate(servers)]
        self._marks += marks
        return marks

    def write_if_due(self) -> None:
        """A long job should not have to end before its trace can be read. Names that reach
        the traced steps later are added when it does."""
        due = self._past_the_end and not self._written
        if due and all(marks.decode for marks in self._marks):
            self._write()

    def close(self) -> None:
        if len(self._marks) > self._written or not self._trace:
            self._write()
        elif not self._marks:
            log.warning(
                "no trace was written: BYTEPS_TRACE_START_STEP is %d, and the job took %s",
                self._trace.first_step,
                counted(max(self._steps.values(), default=0), "step"),
            )

    def _write(self) -> None:
        self._written = len(self._marks)
        events = list(_events([marks for marks in self._marks if marks.decode]))
        writer = self._path.with_suffix(f".{os.getpid()}")
        try:
            writer.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
            writer.replace(self._path)
        except OSError as error:  # no reason to lose the training too
            log.warning("cannot write the trace to %s: %s", self._path, error.strerror)
        else:
            log.info("wrote the trace to %s", self._path)


def _clock_offsets(finished: list[Marks]) -> dict[int, float]:
    """How far each server's clock is ahead. No message arrives before it was sent, which bounds
    that from both sides; where 0 is within the bounds, the server shares this host's clock."""
    least: defaultdict[int, list[float]] = defaultdict(list)
    most: defaultdict[int, list[float]] = defaultdict(list)
    for marks in finished:
        assert marks.encode is not None
        assert marks.at_server is not None
        least[marks.server].append(marks.at_server[-1] - marks.received)
        most[marks.server].append(marks.at_server[0] - marks.encode[1])
    bounds = {server: (max(least[server]), min(most[server])) for server in least}
    return {at: 0 if low <= 0 <= high else (low + high) / 2 for at, (low, high) in bounds.items()}


def _events(finished: list[Marks]) -> Iterator[dict[str, object]]:
    offsets, epoch = _clock_offsets(finished), time.time() - time.monotonic()
    numbers = {name: i for i, name in enumerate(dict.fromkeys(marks.name for marks in finished))}
    for name, number in numbers.items():
        yield {"ph": "M", "name": "process_name", "pid": number, "args": {"name": name}}
    for marks in finished:
        assert marks.encode is not None
        assert marks.at_server is not None
        assert marks.decode is not None
        at_server = [moment - offsets[marks.server] for moment in marks.at_server]
        moments = [marks.begun, *marks.encode, *at_server, marks.received, *marks.decode]
        stages = "queue", "encode", "wire", "peers", "queue", "server", "wire", "queue", "decode"
        start = round((marks.begun + epoch) * 1e6)
        for stage, moment in zip(stages, moments[1:], strict=True):
            stop = max(round((moment + epoch) * 1e6), start)
            yield {
                "ph": "X",
                "name": stage,
                "cat": "Comm",
                "pid": numbers[marks.name],
                "tid": marks.index,
                "ts": start,
                "dur": stop - start,
                "args": {"name": marks.name, "step": marks.step, "server": marks.server},
            }
            start = stop
