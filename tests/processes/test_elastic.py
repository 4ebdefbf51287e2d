"""Workers and servers that come and go, under local steps on NumPy arrays."""

import os
import signal
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bpscompress as bps
from jobs import BPSCOMPRESS, assert_all_fail, slow, wait_until
from proxy import Proxy
from sites import assert_replicas_agree, events_in, latest, send, trainee, wait_for_steps
from trainee import Trainee


def start(site, workers=3, least=2, variables=None, **settings):
    site.cluster.variables |= {"BPSCOMPRESS_PEER_TIMEOUT": 1000} | (variables or {})
    site.serve(workers, "--min-workers", least)
    started = [site.join(trainee(**settings)) for _ in range(workers)]
    wait_for_steps(started, workers)
    return sorted(started, key=lambda each: latest(each)["seat"])


def in_one_job(jobs, function, workers, least, **variables):
    """The finished `bpscompress run`."""
    run = [BPSCOMPRESS, "run", "-n", str(workers), "-s", "2", "--min-workers", str(least), "--"]
    done = jobs.call(run + jobs.worker_command(function), **variables)
    print(done.stdout, done.stderr)
    return done


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_rounds_end_without_a_dead_worker_and_cover_those_that_took_part(jobs):
    def work():
        own = 10.0 ** bps.rank()
        bps.declare("coded", compressor="topk", k=0.5, ef="vanilla", min_bytes=0)
        pair = np.tile(np.float32([own, 0]), 50)
        assert (bps.push_pull(pair.copy(), "coded", lr=0.1)[::2] == 37).all()
        if bps.rank() == 0:
            die()
        assert_allclose(bps.push_pull(pair.copy(), "coded", lr=0.1)[::2], 55, 1e-6)
        assert (bps.push_pull(np.full(3000, own), "plain") == 55).all()
        assert bps.push_pull(np.array([own], "i8"), "count", average=False) == 110
        assert bps.allgather(np.full(bps.rank(), own), "rows").tolist() == [10, 100, 100]
        assert bps.allgather_object(bps.rank()) == [1, 2]
        assert bps.broadcast_object(own, 2) == 100
        with pytest.raises(bps.JobError, match="worker 0 has dropped out"):
            bps.broadcast(np.ones(3), "from the dead")
        bps.barrier()
        bps.save_state("saved")  # which closes the gap in the ranks
        assert sorted(bps.allgather_object(bps.rank())) == [0, 1] == [*range(bps.size())]
        assert_allclose(bps.push_pull(pair.copy(), "coded", lr=0.1)[::2], 55, 1e-6)
        print("all right")

    done = in_one_job(jobs, work, 3, 2, BYTEPS_PARTITION_BYTES=4000)
    assert (done.returncode, done.stdout.count("all right")) == (0, 2)
    assert "was killed by signal 9 (Killed). That leaves 2 workers" in done.stderr


def test_a_script_that_cannot_take_newcomers_stops_below_the_minimum(jobs):
    def work():
        bps.barrier()
        if bps.rank() == 1:
            die()
        while True:
            bps.push_pull(np.ones(3), "w")

    done = in_one_job(jobs, work, 2, 2)
    assert done.returncode != 0
    assert "fewer workers than the least of 2" in done.stderr


@pytest.mark.parametrize(
    "settings",
    [{}, slow("faults", {"every": 4, "fragments": 2}), slow("faults", {"every": "50ms"})],
)
def test_rank_0_is_killed_and_a_newcomer_takes_its_place(site, settings):
    first, *others = start(site, **settings)
    send(first)
    wait_for_steps(others, 2)
    assert sorted(latest(each)["rank"] for each in others) == [0, 1]
    step, newcomer = latest(others[0])["step"], site.join(trainee(**settings))
    wait_for_steps([newcomer, *others], 3)
    assert events_in(newcomer.output, "start")[0]["step"] >= step
    assert [latest(each)["rank"] for each in (newcomer, *others)] == [0, 1, 2]
    site.finish([newcomer, *others])
    assert_replicas_agree([first, newcomer, *others])
    assert first.wait(60) == 137
    assert "differ" not in "".join(each.output for each in (newcomer, *others))


def test_the_others_keep_training_while_a_newcomer_gets_the_weights(site):
    settings = {"size": 1_500_000, "pause": 0.02}
    workers = start(site, 1, 1, **settings)
    with Proxy(site.port) as tunnel:
        tunnel.stall_after = 1_000_000
        newcomer = site.join(trainee(**settings), through=tunnel)
        wait_until(lambda: tunnel.is_stalled)
        assert [each["state"] for each in site.status()["workers"]] == ["training", "joining"]
        wait_for_steps(workers, 1, more=10)
        tunnel.resume()
        wait_for_steps([newcomer], 2)
        site.finish([newcomer, *workers])
        # The weights came once, and the rounds that it missed were compressed.
        steps = events_in(newcomer.output, "end")[0]["step"]
        assert 6e6 < tunnel.carried_back < 6e6 + 1.6e6 + steps * 70_000
    assert_replicas_agree([newcomer, *workers])


def test_below_the_minimum_they_wait_and_say_so(site):
    lost, left = start(site, 2, 2)
    send(lost)
    left.wait_for("waiting for 1 of 2 workers to join")
    step = latest(left)["step"]
    assert site.status()["waiting_for"] == "1 of 2 workers"
    stranger = site.join(trainee(size=50_000))
    assert stranger.wait(60) == 1
    assert "a is float32 (25000,) here and float32 (30000,) there" in stranger.output
    assert latest(left)["step"] <= step + 3
    newcomer = site.join(trainee())
    wait_for_steps([left, newcomer], 2)
    site.finish([left, newcomer])
    assert_replicas_agree([left, newcomer])


def test_a_frozen_worker_is_dropped_and_comes_back(site):
    workers = start(site, variables={"BPSCOMPRESS_PEER_TIMEOUT": 2})
    send(workers[1], signal.SIGSTOP)
    wait_for_steps(workers[::2], 2)
    assert "has been silent for 2 s" in workers[0].output
    send(workers[1], signal.SIGCONT)
    wait_for_steps(workers, 3, more=20)
    site.finish(workers)
    assert_replicas_agree(workers)


def test_on_sigterm_a_worker_hands_in_what_it_has_not_sent(jobs):
    """Top-k sends one element in a round, so nearly all of the one step is still to be sent."""

    def work():
        own = Trainee(2000, "topk k=1", outer_lr=1)
        before, idle = own.agreed(), np.zeros(2000, "f4")
        own.step(np.linspace(3, 6, 2000, dtype="f4") if own.seat == 0 else idle)
        if own.seat == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        while own.run.step < 10:
            own.step(idle)
        own.run.finish()
        assert (own.seat > 0, bps.size()) == (True, 2)
        assert_allclose(own.weights - before, np.linspace(1, 2, 2000), atol=0.03)
        print("all right")

    done = in_one_job(jobs, work, 3, 2)
    assert (done.returncode, done.stdout.count("all right")) == (0, 2)
    assert "worker 0 has handed in its residual" in done.stderr


def test_the_launcher_passes_sigterm_on_and_all_its_workers_leave_well(site):
    site.serve(3, "--min-workers", 1)
    pair, single = site.join(trainee(), "-n", 2), site.join(trainee())
    wait_for_steps([single], 3)
    pair.send_signal(signal.SIGTERM)
    assert (pair.wait(60), pair.output.count("handed in")) == (0, 2)
    wait_for_steps([single], 1)
    site.finish([single])


@pytest.mark.parametrize("number", [signal.SIGKILL, slow("faults", signal.SIGTERM)])
def test_workers_wait_for_a_server_that_is_started_again(site, number):
    workers = start(site, codec="randomk k=10%")
    for _ in range(2):
        site.server.send_signal(number)
        site.server.wait()
        for each in workers:
            wait_until(lambda each=each: "waiting for the scheduler" in each.output[-200:])
        steps = [latest(each)["step"] for each in workers]
        site.serve(3, "--min-workers", 2)
        wait_for_steps(workers, 3, more=10)
        assert [latest(each)["seat"] for each in workers] == [latest(x)["rank"] for x in workers]
    site.finish(workers)
    assert_replicas_agree(workers)
    for each, step in zip(workers, steps, strict=True):
        later = [x["step"] for x in events_in(each.output, "step") if x["step"] >= step]
        assert 1 <= min(np.diff(later)) <= max(np.diff(later)) <= 3


def test_ctrl_c_on_the_server_ends_the_job(site):
    workers = start(site, 2, 1)
    site.server.send_signal(signal.SIGINT)
    assert_all_fail(workers, "the scheduler was stopped: SIGINT")


@pytest.mark.slow("faults")
def test_a_further_server_may_be_replaced_and_outlasts_the_first(site):
    def further():
        return site.cluster.start([BPSCOMPRESS, "server", site.address])

    options = 2, "--min-workers", 2, "--servers", 2
    site.cluster.variables["BYTEPS_PARTITION_BYTES"] = 40_000
    site.serve(*options)
    second, workers = further(), [site.join(trainee()) for _ in range(2)]
    wait_for_steps(workers, 2)
    second.kill()
    workers[0].wait_for("waiting for 1 of 2 servers")
    second = further()
    wait_for_steps(workers, 2)
    site.server.kill()
    site.server.wait()
    site.serve(*options)
    wait_for_steps(workers, 2, more=10)
    site.finish(workers)
    assert second.wait(60) == 0
    assert_replicas_agree(workers)


def test_a_worker_whose_agreed_weights_differ_is_named_and_mended(jobs):
    def work():
        own = Trainee()
        for step in range(12):
            if (own.seat, step) == (0, 4):
                own.run._algorithms[0].fragments[0].agreed.view("i4")[123] ^= 1
            own.step()
            hashes = bps.allgather_object(own.agreed().tobytes())
            assert len(set(hashes)) == 1 or 4 <= step <= 6
        own.run.finish()

    done = in_one_job(jobs, work, 3, 3)
    assert done.returncode == 0
    assert "weights of worker 0 differ, so it gets those of workers 1, 2" in done.stderr


@pytest.mark.parametrize("least", [None, slow("faults", 2)])
def test_in_rounds_of_a_fixed_time_each_takes_the_steps_it_can_and_is_weighted_by_them(jobs, least):
    def work():
        own = Trainee(1000, "none", [0.005, 0.05][bps.rank()], every="400ms", outer_lr=1)
        before, unit = own.agreed(), np.zeros(1000, "f4")
        unit[bps.rank()], sent, steps = 1, None, 0
        while (own.agreed() == before).all():
            own.step(unit)
            steps += 1
            if sent is None and own.run._algorithms[0].fragments[0].round:
                sent = steps
        moved = (own.agreed() - before)[:2]
        while own.run.step < 300:
            own.step(unit)
            steps += 1
        own.run.finish()
        return sent, moved, steps, own.run.step, own.weights

    fast, slower = jobs.run(work, BPSCOMPRESS_MIN_WORKERS=least)
    counts = np.array([fast[0], slower[0]])
    assert_allclose(fast[1], counts * counts / counts.sum(), 1e-4)
    assert (fast[2], fast[3], slower[3]) == (300, 300, 300)
    assert slower[2] < 150
    assert np.array_equal(fast[4], slower[4])


def test_run_starts_a_dead_worker_again_and_its_own_calls_fit_in(jobs):
    def work():
        bps.barrier()
        bps.load_state("nowhere") if os.path.exists("died") else None
        own = Trainee()
        while not os.path.exists("back") or own.run.step % 50:
            assert bps.push_pull(np.ones(2), "before the step")[0] == 1
            own.step()
            size = bps.push_pull(np.ones(1), "after the step", average=False)[0]
            if own.seat == 1 and not os.path.exists("died"):
                open("died", "w").close()
                die()
            if own.seat == 1 and size == 2 and own.run.step % 50 == 25:
                open("back", "w").close()
        own.run.finish()
        own.say("end")

    run = [BPSCOMPRESS, "run", "-n", "2", "--min-workers", "1", "--restarts", "1", "--"]
    done = jobs.call(run + jobs.worker_command(work))
    assert done.returncode == 0, done.stderr
    first, second = events_in(done.stdout)
    assert (first["agreed"], first["step"]) == (second["agreed"], second["step"])


def test_a_newcomer_that_is_too_late_ends_well_and_one_that_calls_too_early_is_told(site):
    workers = start(site, 1, 1)
    hasty = site.join(lambda: bps.allgather_object(1))
    assert (hasty.wait(60), "make it inside LocalSteps" in hasty.output) == (1, True)

    def late():
        print("joined", flush=True)
        wait_until(lambda: os.path.exists("stop"))
        time.sleep(1)
        Trainee()
        sys.exit(3)

    (latecomer := site.join(late)).wait_for("joined")
    site.finish(workers)
    assert latecomer.wait(60) == 0
    assert "the job has finished" in latecomer.output


@pytest.mark.slow("faults")
def test_the_scheduler_of_a_cluster_takes_its_minimum_from_the_variable(cluster):
    cluster.variables["DMLC_NUM_WORKER"] = 3
    roles = [cluster.scheduler(BPSCOMPRESS_MIN_WORKERS=2), cluster.server()]

    def worker(machine):
        return cluster.start(trainee(), DMLC_ROLE="worker", DMLC_WORKER_ID=machine)

    workers = [*map(worker, range(3))]
    wait_for_steps(workers, 3)
    workers[1].kill()
    workers[1] = worker(1)
    wait_for_steps(workers, 3)
    (cluster.jobs.cwd / "stop").touch()
    assert [each.wait(60) for each in roles + workers] == [0] * 5
    assert_replicas_agree(workers)
