"""`bpscompress demo`: runs one job that trains with each codec, and shows what it saves.

With PyTorch it then runs examples/language_model.py. `language_model.py` in this folder is a link
to that script, and a wheel holds a copy.
"""

import importlib.util
import json
import os
import shlex
import sys

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

import bpscompress as bps

from .._errors import ConfigError
from ..bench.cluster import REPORT, calling, report
from ..bench.datasets import digits
from ..bench.training import Point, Recipe
from ..launch.launchers import run_job
from ..runtime.hosting import own_module

_WORKERS, _TRANSFORMER_STEPS = 2, 600
_RECIPE = Recipe((64, 512, 256, 10), batch=32, epochs=20, warm_up_steps=20, tests_per_epoch=1)
_RUNS = {
    "uncompressed": "none",
    "onebit": "onebit",
    "top-k 1%": "topk k=1%",
    "random-k 5%": "randomk k=5%",
}


def run() -> int:
    if importlib.util.find_spec("sklearn") is None:
        raise ConfigError('the demo needs scikit-learn\'s digits: pip install ".[bench]"')
    # The network is so small that the usual threshold would exempt its last layer.
    os.environ.setdefault("BYTEPS_MIN_COMPRESS_BYTES", "4096")
    console = Console(highlight=False)
    status = _compare_codecs(console) or _train_transformer(console)
    if status:
        print("bpscompress: the demo failed", file=sys.stderr)
    return status


def _compare_codecs(console: Console) -> int:
    console.print(f"Training on scikit-learn's digits with {_WORKERS} workers and a server.")
    latest: dict[str, Point] = {}
    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[note]}")
    transient = not console.is_terminal
    with Progress(*columns, TimeElapsedColumn(), console=console, transient=transient) as progress:
        bars = {run: progress.add_task(run, False, _RECIPE.epochs, note="") for run in _RUNS}

        def show(tag: str, is_error: bool, line: bytes) -> None:
            text = line.decode(errors="replace").rstrip()
            if is_error or not text.startswith(REPORT):
                _show_log(console, tag, text)
                return
            record = json.loads(text.removeprefix(REPORT))
            run = record.pop("run")
            latest[run] = point = record
            note = f"epoch {point['epoch']:g}/{_RECIPE.epochs}, accuracy {point['accuracy']:.1%}"
            progress.start_task(bars[run])
            progress.update(bars[run], completed=point["epoch"], note=note)
            if not console.is_terminal and point["epoch"] % 10 == 0:
                console.print(f"{run}: {note}")

        status = run_job(_WORKERS, 1, calling(_work, _RECIPE), show)
    if status:
        return status
    console.print(_table(latest))
    console.print(
        "Bytes are one worker's gradients, with headers; about as many come back.\n"
        "The times are for one host. The slower the link, the more the bytes matter."
    )
    return 0


def _train_transformer(console: Console) -> int:
    if importlib.util.find_spec("torch") is None:
        install = shlex.join([sys.executable, "-m", "pip", "install", "torch"])
        hint = f"\nWith PyTorch, the demo also trains a transformer with local steps: {install}"
        console.print(hint, markup=False, soft_wrap=True)
        return 0
    console.print(
        f"\nTraining a transformer on Python's source, for {_TRANSFORMER_STEPS} steps of AdamW."
    )

    def show(tag: str, is_error: bool, line: bytes) -> None:
        text = line.decode(errors="replace").rstrip()
        if is_error:
            _show_log(console, tag, text)
        else:
            console.print(f"  {text}", markup=False, soft_wrap=True)

    command = own_module(f"{__package__}.language_model", f"--steps={_TRANSFORMER_STEPS}")
    columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as progress:
        progress.add_task("with whole gradients, and then with local steps", total=None)
        status = run_job(_WORKERS, 1, command, show)
    if not status:
        console.print("A lower loss is better. The script is examples/language_model.py.")
    return status


def _show_log(console: Console, tag: str, text: str) -> None:
    console.print(f"[{tag}] {text}", markup=False, style="dim", soft_wrap=True)


def _work(recipe: Recipe) -> None:
    """Runs on each worker, and holds a fifth of the images back for the tests."""
    images = digits()
    order = np.random.default_rng(0).permutation(len(images.labels))
    test, train = (
        images._replace(pixels=images.pixels[part], labels=images.labels[part])
        for part in np.split(order, [len(order) // 5])
    )
    bps.init()
    for run, settings in _RUNS.items():
        for point in recipe.train(run.split()[0], settings, "sgd", 0, train, test):
            report(run=run, **point)


def _table(ends: dict[str, Point]) -> Table:
    table = Table("codec")
    for heading in ("test accuracy", "bytes sent", "ratio", "ms per step"):
        table.add_column(heading, justify="right")
    for run, end in ends.items():
        ratio, ms = end["raw_bytes"] / end["sent_bytes"], 1000 * end["step_seconds"]
        table.add_row(
            run, f"{end['accuracy']:.1%}", f"{end['sent_bytes']:,}", f"{ratio:.1f}x", f"{ms:.1f}"
        )
    return table
