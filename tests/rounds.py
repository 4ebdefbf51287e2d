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


def assert_all_codecs_follow_the_arithmetic(workers, hosts=None):
    """`hosts` has the ranks of those that sum among themselves first."""
    hosts = hosts or [[rank] for rank in range(len(workers))]
    for index, (name, params) in enumerate(CODECS.items()):
        reference = Exchange(params | STATEFUL, len(hosts), SIZE, 1000, name)
        # Dithering draws by its sender, which on a host is whichever worker carries the partition.
        is_known = len(hosts) == len(workers) or params.get("compressor") != "dithering"
        for step in range(len(RATES)):
            sums = [sum(gradient(SIZE, rank, step, index) for rank in ranks) for ranks in hosts]
            expected = reference.push_pull(sums, rate(step, index), step % 3 != 0, len(workers))
            for results in workers:
                if is_known:
                    assert_array_equal(results[name, step], expected, f"{name}, round {step}")
                assert results[name, step].tobytes() == workers[0][name, step].tobytes()
