"""`bpscompress demo`, with MXNet and on a host where it does not import."""

import re

import pytest

from jobs import BPSCOMPRESS, TESTS


@pytest.mark.parametrize("hide_mxnet", [False, True])
def test_the_demo_ends_with_a_table_of_measured_figures(jobs, hide_mxnet):
    if hide_mxnet:
        (jobs.folder / "mxnet.py").write_text("raise OSError('libarmpl_lp64_mp.so is missing')")
    done = jobs.call([BPSCOMPRESS, "demo"], PYTHONPATH=f"{jobs.folder}:{TESTS}")
    assert done.returncode == 0, done.stdout + done.stderr
    assert not hide_mxnet or "training a NumPy model" in done.stdout
    rows = re.findall(r"([\d.]+)% \W +([\d,]+) \W +([\d.]+)x \W +([\d.]+) ", done.stdout)
    accuracy, sent, ratio, _ = zip(
        *([float(c.replace(",", "")) for c in row] for row in rows), strict=True
    )
    assert len(rows) == 4
    assert min(accuracy) > 90
    assert min(accuracy[1:3]) > accuracy[0] - 2
    assert ratio == pytest.approx([sent[0] / each for each in sent], abs=0.1)
    assert min(ratio[1:]) > 15
