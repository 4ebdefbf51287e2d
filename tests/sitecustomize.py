"""Halves the time that the tests' processes take to load a framework. Python runs this in each one
that has this folder in PYTHONPATH."""

import atexit
import gc
import sys
from importlib.machinery import PathFinder


class _WithoutExtras(PathFinder):
    """MXNet and Keras load these if they can, and a user who installs an extra has none of them."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name in ("matplotlib", "scipy", "sklearn"):
            for framework in filter(None, map(sys.modules.get, ("mxnet", "keras", "tensorflow"))):
                if getattr(framework.__spec__, "_initializing", False):
                    return None
        return PathFinder.find_spec(name, path, target)


sys.meta_path[sys.meta_path.index(PathFinder)] = _WithoutExtras
# A framework has a million objects, which Python would go through again and again.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
