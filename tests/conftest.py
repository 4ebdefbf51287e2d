import os
from contextlib import closing

import pytest
from hypothesis import settings

import bpscompress as bps
from jobs import Cluster, Jobs
from ranks import Ranks

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

for name in list(os.environ):
    if name.startswith(("DMLC_", "BYTEPS_", "BPSCOMPRESS_", "NVIDIA_VISIBLE_DEVICES", "SLURM_")):
        del os.environ[name]


@pytest.fixture
def jobs(tmp_path):
    return Jobs(tmp_path)


@pytest.fixture
def cluster(jobs):
    with Cluster(jobs) as started:
        yield started


@pytest.fixture
def alone(monkeypatch):
    """A job of one in this process, which compresses tensors of any size."""
    monkeypatch.setenv("BYTEPS_MIN_COMPRESS_BYTES", "0")
    bps.init()
    yield
    bps.shutdown()


@pytest.fixture(scope="session")
def two():
    """Ranks of the torch backend: two, unless a run asks for another number."""
    with closing(Ranks(2)) as ranks:
        yield ranks
