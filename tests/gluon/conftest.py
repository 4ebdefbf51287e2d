import platform
from contextlib import closing

import pytest

from ranks import Ranks, without_torch


def pytest_pycollect_makemodule(module_path, parent):
    if platform.machine() != "x86_64":
        pytest.skip("MXNet's wheel imports without further libraries only on x86-64")


@pytest.fixture(scope="session")
def pair():
    with closing(Ranks(2, without_torch, "bpscompress.mxnet")) as ranks:
        yield ranks
