import platform

import pytest


def pytest_pycollect_makemodule(module_path, parent):
    if platform.machine() != "x86_64":
        pytest.skip("MXNet's wheel imports without further libraries only on x86-64")
