"""`bpscompress status`: asks a job's scheduler how its workers are doing."""

import json
import os
from contextlib import closing
from dataclasses import replace
from typing import Any

from rich.console import Console
from rich.table import Table

from .._errors import JobError
from ..bench import units
from ..settings import read_settings, served, with_secret
from ..transport.probe import probe
from ..transport.scheduler_client import SchedulerClient

_PATIENCE_SECONDS = 10.0
_COUNTS = ("step", "sent_bytes", "received_bytes")

Row = dict[str, Any]


def show(address: str, as_json: bool) -> int:
    answer = _ask(address)
    workers = [*map(_row, answer["workers"])]
    timed = [each for each in workers if each["seconds_per_step"] and each["state"] == "training"]
    slowest = max(timed, key=lambda each: each["seconds_per_step"]) if len(timed) > 1 else None
    job = {
        "state": "failed" if answer["failure"] else "waiting" if answer["missing"] else "running",
        "waiting_for": answer["missing"] or None,
        "failure": answer["failure"],
        "min_workers": answer["min_workers"],
        "slowest": slowest and slowest["worker"],
        "workers": workers,
    }
    if as_json:
        print(json.dumps(job, indent=2))
    else:
        _print(job, address)
    return int(job["state"] == "failed")


def _ask(address: str) -> Row:
    settings = with_secret(read_settings("server", served(os.environ, address)))
    assert settings.cluster is not None
    brief = replace(settings, timeout=_PATIENCE_SECONDS)
    with closing(SchedulerClient(brief, settings.cluster)) as client:
        client.locate()
        try:
            probe(client.endpoint, _PATIENCE_SECONDS)
        except OSError as error:
            raise JobError(f"no job answers at {address}: {error.strerror or error}") from None
        return client.inquire()


def _row(worker: Row) -> Row:
    figures = worker["progress"]
    row = {key: worker[key] for key in ("worker", "host", "pid", "state")}
    row |= {key: int(figures.get(key, 0)) for key in _COUNTS}
    return row | {
        "waited_seconds": figures.get("waited_seconds", 0.0),
        "seconds_per_step": figures.get("seconds_per_step"),
        "last_contact_seconds": round(worker["silent_seconds"], 3),
    }


def _print(job: Row, address: str) -> None:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200
    state = {
        "waiting": f"waits for {job['waiting_for']}",
        "failed": f"has failed: {job['failure']}",
    }
    least = f" It needs at least {job['min_workers']} of its workers." if job["min_workers"] else ""
    console.print(f"The job at {address} {state.get(job['state'], 'is running')}.{least}")
    table = Table(box=None, pad_edge=False)
    for title in ("worker", "host", "state"):
        table.add_column(title, overflow="fold")
    for title in ("step", "sent", "received", "waited", "each step", "last contact"):
        table.add_column(title, justify="right", no_wrap=True)
    for each in job["workers"]:
        table.add_row(
            "" if each["worker"] is None else str(each["worker"]),
            each["host"],
            each["state"],
            f"{each['step']:,}",
            *(units.bytes_text(each[key]) for key in _COUNTS[1:]),
            f"{each['waited_seconds']:,.1f} s",
            f"{units.figure(each['seconds_per_step'] * 1000)} ms"
            if each["seconds_per_step"]
            else "",
            f"{each['last_contact_seconds']:.1f} s ago",
        )
    if job["workers"]:
        console.print(table)
    if job["slowest"] is not None:
        console.print(f"Worker {job['slowest']} is the slowest: it computes longest for each step.")
