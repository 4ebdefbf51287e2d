"""A `Job` that the script holds itself, beside or in place of the default one."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bpscompress as bps
from jobs import assert_all_fail, free_port
from reference import CODECS, STATEFUL, Exchange, gradient

TOPK = CODECS["topk"] | STATEFUL
SMALL = {"BYTEPS_MIN_COMPRESS_BYTES": "0"}


def test_two_jobs_keep_their_names_and_their_state_apart():
    references = [Exchange(TOPK, 1, 100, 100, "w") for _ in range(2)]
    with bps.Job(environ=SMALL) as first, bps.Job(environ=SMALL) as second:
        assert not bps.is_initialized()
        for step in range(3):
            for number, (job, reference) in enumerate(zip((first, second), references)):  # noqa: B905
                job.declare("w", **TOPK)
                expected = reference.push_pull([gradient(100, number, step)], None)
                assert_array_equal(job.push_pull(gradient(100, number, step), "w"), expected)
        assert first.stats().raw_bytes == 1200
    with pytest.raises(bps.ConfigError, match="shutdown"):
        first.barrier()


def test_a_state_dict_takes_a_job_of_one_on_with_the_same_bits():
    with bps.Job(environ=SMALL) as old, bps.Job(environ=SMALL) as new:
        assert old.state_dict() == {}
        old.declare("w", **TOPK)
        old.push_pull(gradient(100, 0, 0), "w")
        new.load_state_dict(old.state_dict())
        new.declare("w", **TOPK)
        assert_array_equal(*(job.push_pull(gradient(100, 0, 1), "w") for job in (old, new)))
        with pytest.raises(bps.ConfigError, match="state_dict"):
            new.load_state_dict({"w": np.ones(1)})


def test_a_worker_may_be_in_two_jobs_and_one_may_fail_alone(jobs):
    port = free_port()

    def work():
        with pytest.raises(bps.ConfigError, match="already"):
            bps.Job()
        by_hand = {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": 1, "DMLC_PS_ROOT_PORT": port}
        other = bps.Job(
            environ=by_hand | {"BYTEPS_LOCAL_SIZE": 2, "BYTEPS_LOCAL_RANK": 1 - bps.rank()}
        )
        ranks = other.allgather_object(bps.rank())
        other.declare("w", compressor="onebit", ef="vanilla")
        with pytest.raises(bps.JobError, match="disagree"):
            other.push_pull(np.ones(1 + other.rank), "w")
        return ranks, bps.allgather_object(bps.rank())

    assert jobs.run(work) == [([1, 0], [0, 1])] * 2


@pytest.mark.slow("faults")
def test_under_the_torch_backend_a_second_job_is_another_or_one_of_its_own(two):
    def work():
        with pytest.raises(bps.ConfigError, match="environ="):
            bps.Job("torch", environ={})
        with bps.Job() as second, bps.Job(environ={}) as own:
            return [job.allgather_object(bps.rank()) for job in (second, own, bps.default_job())]

    assert two.run(work) == [[[0, 1], [rank], [0, 1]] for rank in range(2)]


def test_an_exception_inside_the_block_is_named_to_the_others(cluster):
    def work():
        with bps.default_job() as job:
            if job.rank == 1:
                raise KeyError("no such batch")
            job.barrier()

    scheduler, server, waiting, _ = cluster.everyone(work)
    assert_all_fail([scheduler, server, waiting], "worker 1", "no such batch")


def test_the_default_job_ends_with_its_object():
    bps.init()
    bps.default_job().shutdown()
    assert not bps.is_initialized()
    with pytest.raises(bps.ConfigError, match="init"):
        bps.rank()
    bps.init()
    assert bps.size() == 1
    bps.shutdown()
