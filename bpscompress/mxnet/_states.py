"""A worker's own state in the file of `save_states`. It follows Gluon's pickle, where a plain
trainer does not look."""

import pickletools
from collections import deque

import numpy as np

from .._errors import PayloadError
from ..compression.partition import Array


def append(path: str, state: Array | None) -> None:
    if state is not None:
        with open(path, "ab") as file:
            file.write(state.data)


def appended(path: str) -> Array | None:
    with open(path, "rb") as file:
        try:
            deque(pickletools.genops(file), 0)  # finds the pickle's end, and builds none of it
        except ValueError as error:
            raise PayloadError(f"{path} is damaged, or not a trainer's states: {error}") from None
        rest = file.read()
    return np.frombuffer(rest, np.uint8) if rest else None
