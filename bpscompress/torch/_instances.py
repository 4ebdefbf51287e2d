"""Finds optimizers and models that a script has made, and has not handed to us."""

import gc
from typing import Any


def instances_of(kind: type) -> list[Any]:
    """PyTorch keeps no list of them. This takes some tens of milliseconds, so call it once."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]
