"""One workload that uses every codec and every rule for the rate, and its check."""

import random

from numpy.testing import assert_array_equal

import bpscompress as bps
from reference import CODECS, STATEFUL, Exchange, gradient

SMALL_PARTITIONS = {"BYTEPS_PARTITION_BYTES": 4000, "BYTEPS_MIN_COMPRESS_BYTES": 0}
SIZE, RATES = 3333, [0, 0.1, 0.1, 0.02, None, 0, 0.3, 0.05]


def rate(step, index):
    """Each name has a schedule of its own, as with several trainers."""
    return RATES[(step + index) % len(RATES)]


def all_codecs(put=lambda array: array):
    names = list(enumerate(CODECS))
    random.Random(bps.rank()).shuffle(names)
    handles = {}
    for index, name in names:
        bps.declare(name, **CODECS[name], **STATEFUL)
        for step in range(len(RATES)):
            g = put(gradient(SIZE, bps.rank(), step, index))
            handles[name, step] = bps.push_pull_async(g, name, step % 3 != 0, rate(step, index))
    return {key: handle.wait() for key, handle in handles.items()}


def assert_all_codecs_follow_the_arithmetic(workers):
    for index, (name, params) in enumerate(CODECS.items()):
        reference = Exchange(params | STATEFUL, len(workers), SIZE, 1000, name)
        for step in range(len(RATES)):
            gradients = [gradient(SIZE, rank, step, index) for rank in range(len(workers))]
            expected = reference.push_pull(gradients, rate(step, index), step % 3 != 0)
            for results in workers:
                assert_array_equal(results[name, step], expected, f"{name}, round {step}")
                assert results[name, step].tobytes() == workers[0][name, step].tobytes()
