import os
import tempfile
from contextlib import closing
from functools import partial

import pytest
from hypothesis import settings

import bpscompress as bps
from forked import IN_TORCH_GROUP, TORCH_APART, WITH_SERVERS, run_forked
from jobs import APART, Cluster, Jobs
from ranks import Ranks
from sites import Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

for name in list(os.environ):
    if name.startswith(("DMLC_", "BYTEPS_", "BPSCOMPRESS_", "NVIDIA_VISIBLE_DEVICES", "SLURM_")):
        del os.environ[name]

# Jobs keep their secret in the home folder. The test of installing still needs pip's settings.
for path in map(os.path.expanduser, ("~/.config/pip/pip.conf", "~/.pip/pip.conf")):
    if os.path.exists(path):
        os.environ.setdefault("PIP_CONFIG_FILE", path)
_home = tempfile.TemporaryDirectory(prefix="home-")
os.environ["HOME"] = _home.name


def pytest_unconfigure():
    _home.cleanup()


@pytest.fixture
def jobs(tmp_path):
    return Jobs(tmp_path)


@pytest.fixture
def cluster(jobs):
    with Cluster(jobs) as started:
        yield started


@pytest.fixture
def site(cluster):
    return Site(cluster)


@pytest.fixture
def alone(monkeypatch):
    """A job of one in this process, which compresses tensors of any size."""
    monkeypatch.setenv("BYTEPS_MIN_COMPRESS_BYTES", "0")
    bps.init()
    yield
    bps.shutdown()


def with_servers(way, jobs):
    return partial(run_forked, jobs) if way == "forked" else partial(jobs.run, **APART)


@pytest.fixture(params=WITH_SERVERS)
def run(request, jobs):
    """Runs a function on so many workers and servers, and returns each worker's result."""
    return with_servers(request.param, jobs)


@pytest.fixture(params=[*WITH_SERVERS, pytest.param("torch", marks=IN_TORCH_GROUP), TORCH_APART])
def backend(request, jobs):
    """Runs a function on so many workers, under each backend in turn."""
    if request.param.startswith("torch"):
        variables = APART if request.param == "torch, apart" else {}
        return partial(request.getfixturevalue("two").run, **variables)
    run = with_servers(request.param, jobs)
    return lambda work, size, **more: run(work, size, 2, **{"BYTEPS_MIN_COMPRESS_BYTES": 0} | more)


@pytest.fixture(scope="session")
def two():
    """Ranks of the torch backend: two, unless a run asks for another number."""
    with closing(Ranks(2)) as ranks:
        yield ranks
