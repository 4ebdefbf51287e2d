"""Keras has one back end in each process, so tests hand their work to workers that have it."""

import importlib
import platform
from contextlib import closing

import pytest

from ranks import Ranks, without_torch


class Workers(Ranks):
    def __init__(self, backend):
        if backend == "tensorflow" and platform.machine() != "x86_64":
            pytest.skip("tensorflow-cpu has no wheel for this platform")
        super().__init__(2, without_torch, KERAS_BACKEND=backend, TF_CPP_MIN_LOG_LEVEL="2")
        self.backend = backend

    def run(self, function, size=None, **variables):
        """The function gets the module `fits`."""
        return super().run(lambda: function(importlib.import_module("fits")), size, **variables)

    def alone(self, function):
        return self.run(function, 1)[0]


@pytest.fixture(scope="session")
def on_tensorflow():
    with closing(Workers("tensorflow")) as workers:
        yield workers


@pytest.fixture(scope="session")
def on_torch():
    with closing(Workers("torch")) as workers:
        yield workers


@pytest.fixture(params=["on_tensorflow", "on_torch"])
def workers(request):
    return request.getfixturevalue(request.param)
