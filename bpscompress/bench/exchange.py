"""`bench exchange`: the time to average one step's gradients, beside other systems."""

import math
import statistics
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from .._errors import ConfigError, Error, JobError
from .._log import counted
from ..settings import read_role, read_settings
from . import plots
from .cluster import cluster, environment, server_count
from .in_job import InJob
from .own_jobs import OwnJobs
from .presets import PEERS, WAYS, chosen_codecs
from .report import JobSummary, Report, require_memory
from .shapes import read_model, total_bytes
from .steps import WARM_UP, Step
from .subjects import Subject
from .units import bytes_text, figure, link_text

_PROCESS_BYTES = 150e6
_BASELINES = {"gloo": "Gloo", "ddp": "DDP", "none": "none"}
# Where the cores limit it and not the link, Gloo's time varies twofold from one launch to the next.
_GLOO, _GLOO_LAUNCHES, _FAST_LINK = Subject("gloo"), 5, 2.5e9


class _Row(NamedTuple):
    system: str
    title: str
    peer: bool
    settings: str | None
    ms: float
    each_ms: list[float]
    launch_ms: list[float]  # the median of each launch's steps
    sent_bytes: int | None
    error: float


def run(args: Namespace) -> int:
    role = read_role()
    in_job = role == "worker" if role else read_settings("worker").rank_info.size > 1
    silent = in_job and read_settings("worker").rank_info.rank > 0
    report = Report(args, "bench exchange", silent=silent)
    subjects, tensors = _own_subjects(args), read_model(args.model)
    peers = [peer for peer in PEERS if args.peers is None or peer in args.peers]
    size, failed = total_bytes(tensors), dict[str, str]()
    launches: defaultdict[Subject, list[_Row]] = defaultdict(list)
    with _in_job(args) if in_job else _own_jobs(args, size) as runner:
        left_out = {peer: why for peer in peers if (why := runner.obstacle(peer))}
        if left_out and args.peers:
            raise ConfigError("; ".join(f"--peers {name}: {why}" for name, why in left_out.items()))
        subjects += [Subject(peer) for peer in peers if peer not in left_out]
        is_fast = not in_job and (args.link or math.inf) > _FAST_LINK
        turns = in_turns(subjects, args.launches, is_fast)
        with report.progress(len(turns) * (WARM_UP + args.steps)):
            for subject in (each for each in turns if each.label not in failed):
                try:
                    launches[subject].append(_measure(runner, subject, report))
                except JobError:
                    raise
                except Error as error:
                    failed[subject.label] = str(error)
    rows = [_merged(launches[each]) for each in subjects if each.label not in failed]
    link = "this job's own" if in_job else link_text(args.link)
    sizes = runner.workers, runner.servers
    job = JobSummary(args.model, len(tensors), size, link, *sizes, args.colocate)

    privacy = "encrypts here; no other system does" if runner.encrypted else "does not encrypt here"
    if not (in_job or args.link) and read_settings("worker", environment()).shares_memory:
        privacy = "shares memory within this host, unless BPSCOMPRESS_SHARED_MEMORY=0"
    _show(report, job, rows, args.steps, privacy)
    for peer, why in left_out.items():
        report.note(f"Left out {PEERS[peer]}: {why}.")
    for label, why in failed.items():
        report.note(f"FAILED: {label}:")
        report.verbatim(*why.splitlines())
    results = job._asdict() | {"encrypted": runner.encrypted, "steps": args.steps}
    results |= {"systems": [row._asdict() for row in rows], "left_out": left_out, "failed": failed}
    bars = [(row.ms, row.title, row.peer) for row in rows]
    report.finish(results, partial(plots.exchange, str(job), bars))
    return 1 if failed else 0


def in_turns(subjects: list[Subject], launches: int | None, is_fast: bool) -> list[Subject]:
    """The order of the launches. Gloo's are spread evenly among the rest."""
    if launches or not is_fast or _GLOO not in subjects:
        return subjects * (launches or 1)
    turns, gaps = [each for each in subjects if each != _GLOO], _GLOO_LAUNCHES - 1
    for place in [len(turns) * number // gaps for number in range(gaps, -1, -1)]:
        turns.insert(place, _GLOO)
    return turns


def _merged(launches: list[_Row]) -> _Row:
    medians, steps = [each.ms for each in launches], [ms for x in launches for ms in x.each_ms]
    return launches[-1]._replace(ms=statistics.median(medians), each_ms=steps, launch_ms=medians)


def _own_subjects(args: Namespace) -> list[Subject]:
    codecs, ways = chosen_codecs(args.codec), dict.fromkeys(args.via or ["push_pull"])
    for needed in filter(None, [*map(WAYS.get, ways), args.backend == "torch" and "torch"]):
        if not find_spec(needed):
            raise ConfigError(f'that --via or --backend needs {needed}: pip install ".[{needed}]"')
    return [
        Subject(label if way == "push_pull" else f"{label}, {way}", str(spec), way)
        for way in ways
        for label, spec in codecs.items()
    ]


def _in_job(args: Namespace) -> AbstractContextManager[InJob]:
    for flag in ("link", "workers", "servers", "colocate", "no_secret", "backend", "launches"):
        if getattr(args, flag):
            raise ConfigError(
                f"--{flag.replace('_', '-')} describes a job for the benchmark to start, but "
                "DMLC_ROLE or a launcher says that it runs inside one"
            )
    return closing(InJob(args.model, args.steps))


@contextmanager
def _own_jobs(args: Namespace, size: int) -> Iterator[OwnJobs]:
    workers = args.workers or 2
    if args.backend == "torch" and (args.servers or args.colocate):
        raise ConfigError("--backend torch has no servers, so it takes neither -s nor --colocate")
    servers = 0 if args.backend == "torch" else server_count(args, workers)
    needed = (workers * 4 + 2) * size + (workers + servers) * _PROCESS_BYTES
    require_memory(needed, f"{args.model} on {counted(workers, 'worker')}")
    encrypted = not args.no_secret and servers > 0
    with cluster(args.link, workers, servers, args.colocate, encrypted) as hosts:
        yield OwnJobs(hosts, args.model, args.steps)


def _measure(runner: InJob | OwnJobs, subject: Subject, report: Report) -> _Row:
    by_number: defaultdict[int, list[Step]] = defaultdict(list)

    def note(step: Step) -> None:
        if step["step"] not in by_number:
            report.advance()
        by_number[step["step"]].append(step)

    report.begin(subject.title)
    runner.measure(subject, note)
    steps = [everyones for number, everyones in sorted(by_number.items()) if number >= 0]
    # A step is over when its slowest worker is done.
    times = [1000 * max(each["seconds"] for each in everyones) for everyones in steps]
    sent = [each["sent"] for everyones in steps for each in everyones if each["sent"] is not None]
    return _Row(
        *(subject.label, subject.title, subject.peer, subject.settings),
        ms=statistics.median(times),
        each_ms=times,
        launch_ms=[statistics.median(times)],
        sent_bytes=round(statistics.mean(sent)) if sent else None,
        error=max(each["error"] for each in steps[-1]),
    )


def _spread(times: list[float]) -> str:
    return f"{figure(min(times))} to {figure(max(times))}"


def _show(report: Report, job: JobSummary, rows: list[_Row], steps: int, privacy: str) -> None:
    times = {row.system: row.ms for row in rows}
    base = next((system for system in _BASELINES if system in times), None)

    is_repeated = any(len(row.launch_ms) > 1 for row in rows)

    def cells(row: _Row) -> dict[str, str | None]:
        return {
            "system": row.title,
            "ms": figure(row.ms),
            "steps": _spread(row.each_ms),
            "launches": _spread(row.launch_ms)
            if len(row.launch_ms) > 1
            else ""
            if is_repeated
            else None,
            f"speed-up over {base and _BASELINES[base]}": base
            and f"{figure(times[base] / row.ms)}x",
            "sent": "" if row.sent_bytes is None else bytes_text(row.sent_bytes),
        }

    report.table(str(job), map(cells, rows))
    report.note(
        f"The median of {counted(steps, 'step')}, and what one worker (on a shaped link, its host) "
        f"sent in each. bpscompress {privacy}. What the lossy codecs cost is for `bench ratios` "
        "and `bench train` to show."
    )
    if is_repeated:
        report.note("A system that was launched several times has the median of its launches.")
    if "ddp-powersgd" in times:
        report.note("PowerSGD has a single bucket, since several get out of order on Gloo.")
