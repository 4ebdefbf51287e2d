"""`bpscompress demo`, which needs no framework, and shows more with PyTorch."""

import re
import sys
from pathlib import Path

import pytest

from bpscompress.cli import demo
from bpscompress.cli.main import main
from commands import slow, without_mxnet
from jobs import BPSCOMPRESS, ROOT


def accuracies(output):
    """From the table at the end, whose other columns must agree with each other."""
    rows = re.findall(r"([\d.]+)% \W +([\d,]+) \W +([\d.]+)x \W +([\d.]+) ", output)
    accuracy, sent, ratio, _ = zip(
        *([float(c.replace(",", "")) for c in row] for row in rows), strict=True
    )
    assert len(rows) == 4
    assert ratio == pytest.approx([sent[0] / each for each in sent], abs=0.1)
    assert min(ratio[1:]) > 15
    return accuracy


def test_a_shortened_demo_learns_with_each_codec(jobs, monkeypatch, capsys):
    monkeypatch.setattr(demo, "_RECIPE", demo._RECIPE._replace(epochs=2))
    for name, value in {**without_mxnet(jobs), "BYTEPS_MIN_COMPRESS_BYTES": "4096"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert min(accuracies(output)) > 40
    assert output.endswith("pip install torch\n")


def test_the_package_has_the_example_that_the_demo_runs():
    own = Path(demo.__file__).with_name("language_model.py")
    assert own.read_text() == (ROOT / "examples/language_model.py").read_text()


@slow
def test_the_demo_loses_little_accuracy(jobs):
    done = jobs.call([BPSCOMPRESS, "demo"], **without_mxnet(jobs))
    assert done.returncode == 0, done.stdout + done.stderr
    accuracy = accuracies(done.stdout)
    assert min(accuracy) > 90
    assert min(accuracy[1:3]) > accuracy[0] - 2
    whole, local = re.findall(r"loss ([\d.]+), +([\d.]+) MB", done.stdout)
    assert float(local[0]) < 1.1 * float(whole[0]) < 2.5
    assert float(local[1]) < float(whole[1]) / 60
