"""scikit-learn's digits, shuffled. Importing scikit-learn would take each worker over a second."""

import functools
from importlib.util import find_spec
from pathlib import Path

import numpy as np


@functools.cache
def digits():
    path = Path(find_spec("sklearn").origin).with_name("datasets") / "data/digits.csv.gz"
    rows = np.loadtxt(path, np.int64, delimiter=",")
    rows = rows[np.random.default_rng(0).permutation(len(rows))]
    return (rows[:, :-1] / 16).astype("f4"), rows[:, -1]
