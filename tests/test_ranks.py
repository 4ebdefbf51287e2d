"""The workers that last for many tests carry nothing from one test to the next."""

import os
import sys
from contextlib import closing

import bpscompress as bps
from ranks import Ranks, without_torch


def test_a_worker_that_is_started_later_joins_those_that_a_test_has_changed(tmp_path):
    def change():
        sys.argv[1:] = ["--epochs=4"]
        os.chdir(tmp_path)

    with closing(Ranks(1, without_torch)) as ranks:
        ranks.run(change)
        assert ranks.run(bps.size, 2, BPSCOMPRESS_TIMEOUT=20) == [2, 2]
