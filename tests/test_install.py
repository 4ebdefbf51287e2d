"""The package as others get it: built from its sdist, installed afresh, used elsewhere."""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile

import pytest

from jobs import ROOT

SCRIPT = """
import numpy as np, bpscompress as bps
bps.init()
bps.declare("w", compressor="onebit", scaling=True, ef="vanilla")
print(bps.push_pull(np.full(20_000, bps.rank(), "f4"), "w")[0], "site-packages" in bps.__file__)
for front_end in ("mxnet", "torch", "keras", "tensorflow"):
    try:
        __import__(f"bpscompress.{front_end}")
    except ImportError as error:
        print(front_end, error)
"""


@pytest.mark.slow("packaging")
def test_a_wheel_built_from_the_sdist_runs_with_no_framework_and_with_one_that_comes_later(jobs):
    source, venv = jobs.folder / "source", jobs.folder / "venv"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info")
    )
    subprocess.run(
        [sys.executable, "-m", "build", source], env=jobs.env(BPSCOMPRESS_CUDA=0), check=True
    )
    (wheel,), (sdist,) = source.glob("dist/*.whl"), source.glob("dist/*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert {"queue.cu", "_cuda.pyx"} <= {os.path.basename(name) for name in archive.getnames()}
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "--quiet", wheel], check=True)
    shutil.rmtree(source)
    (example,) = venv.glob("lib/*/site-packages/bpscompress/cli/language_model.py")
    assert example.read_text() == (ROOT / "examples/language_model.py").read_text()

    done = jobs.call(
        [venv / "bin/bpscompress", "run", "-n", "2", venv / "bin/python", "-c", SCRIPT]
    )
    assert done.returncode == 0, done.stderr
    assert "[1] 0.5 True" in done.stdout
    extras = dict(re.findall(r'\[0\] (\w+) .*pip install "\.\[(\w+)\]"', done.stdout))
    assert extras == {"mxnet": "mxnet", "torch": "torch", "keras": "keras", "tensorflow": "keras"}
    assert "no CUDA kernels" in jobs.call([venv / "bin/bpscompress", "doctor"]).stdout

    if platform.machine() == "x86_64":  # then MXNet arrives, and brings another NumPy
        script = re.search(r"```python\n(.*?)```", (ROOT / "docs/gluon.md").read_text(), re.S)[1]
        script += "import bpscompress; print(bpscompress.__file__)"
        done = jobs.call(
            [venv / "bin/python", "-c", script], PYTHONPATH=sysconfig.get_path("purelib")
        )
        assert done.returncode == 0, done.stderr
        assert done.stdout.startswith("loss 0.")
        assert str(venv) in done.stdout

    (jobs.cwd / "m.json").write_text('{"w": [100, 200]}')
    bench = [
        venv / "bin/bpscompress",
        "bench",
        "exchange",
        "--model",
        "m.json",
        "--codec",
        "onebit",
    ]
    done = jobs.call(bench)
    assert done.returncode == 0, done.stderr
    assert re.search("Gloo.*PyTorch.*not installed", done.stdout)
    assert 'pip install ".[bench]"' in jobs.call([*bench, "--plot", "e.png"]).stderr
