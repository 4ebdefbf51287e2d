"""Two hosts of two workers, against the reference's job of two workers with the hosts' sums."""

import copy
import os
import time
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_local_steps import RECIPES, TOPK, Model, plain, update
from test_tentative import tentative

import bpscompress as bps
from bpscompress.algorithms.space import Space
from bpscompress.exchange import stalls
from forked import IN_TORCH_GROUP, run_forked
from interrupting import Interrupter, Stop, read_checkpoint, stop
from reference import CODECS, STATEFUL, Exchange, gradient
from rounds import RATES, SIZE, SMALL_PARTITIONS

# A random codec draws by its sender, which is whichever worker carries the partition.
NAMES = ["none", "bfloat16", "onebit", "topk", "randomk", "quantize-4", "chunked", "own"]
HOSTS = (0, 1), (2, 3)
slow = pytest.mark.slow("faults")
_OUT_OF_REACH = """
from bpscompress.transport.host import HostLink
call = HostLink.call
HostLink.call = lambda link, found: call(link, {rank: x + "-gone" for rank, x in found.items()})
"""


@pytest.fixture(params=["forked", pytest.param("torch", marks=[IN_TORCH_GROUP, slow])])
def hosts(request, jobs):
    if request.param == "torch":
        return partial(request.getfixturevalue("two").run, size=4, hosts=[2, 2], **SMALL_PARTITIONS)
    return partial(run_forked, jobs, workers=4, servers=2, hosts=2, **SMALL_PARTITIONS)


def rounds(steps, names=NAMES, results=None):
    """Some are tentative, with others between them that nobody keeps."""
    results = {} if results is None else results
    for name in names:
        bps.declare(name, **CODECS[name], **STATEFUL)
    for step in steps:
        for name in names if step % 2 else ():
            tentative(np.full(SIZE, np.inf if bps.rank() == 1 else 1e6, "f4"), name, lr=9.0).wait()
        start = tentative if step % 3 == 1 else bps.push_pull_async
        own = names[:: -1 if bps.rank() % 2 else 1]
        handles = {x: start(gradient(SIZE, bps.rank(), step), x, True, RATES[step]) for x in own}
        results |= {(name, step): handle.wait() for name, handle in handles.items()}
        bps.default_job().engine.keep(names)
    return results


def reference(name, hosts=HOSTS):
    """The result of each round, and the ends after it."""
    exchange = Exchange(CODECS[name] | STATEFUL, len(hosts), SIZE, 1000, name)
    for step, lr in enumerate(RATES):
        sums = [sum(gradient(SIZE, rank, step) for rank in ranks) for ranks in hosts]
        result = exchange.push_pull(sums, lr) * np.float32(len(hosts) / sum(map(len, hosts)))
        yield result, copy.deepcopy([*exchange.workers, exchange.server])


def assert_follows_the_reference(workers, hosts=HOSTS, atol=0):
    expected = {name: [x for x, _ in reference(name, hosts)] for name, _ in workers[0]}
    for results in workers:
        assert results.keys() == workers[0].keys()
        for (name, step), result in results.items():
            assert_allclose(result, expected[name][step], 0, atol, err_msg=f"{name}, round {step}")
            assert result.tobytes() == workers[0][name, step].tobytes()


def test_a_host_sends_one_payload_and_its_workers_share_the_work(hosts):
    def work():
        results, stats = rounds(range(len(RATES))), bps.stats().tensors["none"]
        return results, stats.sent_bytes / stats.raw_bytes, stats.received_bytes / stats.raw_bytes

    results, sent, received = zip(*hosts(work), strict=True)
    assert_follows_the_reference(results)
    for shares in np.reshape([sent, received], (4, 2)):
        assert 1 < sum(shares) < 1.05
        assert min(shares) > 0.3


@slow
@IN_TORCH_GROUP
def test_hosts_may_have_different_numbers_of_workers(two):
    work = partial(rounds, range(len(RATES)))
    results = two.run(work, 4, hosts=[3, 1], **SMALL_PARTITIONS)
    assert_follows_the_reference(results, [(0, 1, 2), (3,)])


def test_other_types_calls_and_groups(hosts):
    def work():
        job, found = bps.default_job(), []
        for dtype in ("float64", "float16", ml_dtypes.bfloat16, "int32"):
            own = np.full((SIZE, 2), bps.rank() + 1, dtype)[:, 0]
            found.append({*bps.push_pull(own, "x", average=False).tolist()})
        found.append({*bps.broadcast(np.full(SIZE, bps.rank()), "root", 1)})
        for ranks in [0, 1], [0, 1, 3]:
            if (group := job.group(ranks)).is_member:
                assert {*group.push_pull(np.full(SIZE, 3.0 * bps.rank()), "x")} == {
                    3 * sum(ranks) / len(ranks)
                }
        return found, bps.stats().tensors["root"].received_bytes / (8 * SIZE)

    found, received = zip(*hosts(work), strict=True)
    assert [*found] == [[{10}] * 4 + [{1}]] * 4
    assert 1 < received[2] + received[3] < 1.05


def test_a_checkpoint_resumes_with_the_same_bits_and_suits_other_arrangements(hosts, jobs):
    flat = partial(run_forked, jobs, workers=4, **SMALL_PARTITIONS)

    def save(folder):
        results = rounds(range(4), ["topk", "onebit"])
        bps.save_state(jobs.folder / folder)
        return results

    def resume(folder):
        bps.load_state(jobs.folder / folder)
        results = rounds(range(4, len(RATES)), ["topk", "onebit"])
        bps.save_state(jobs.folder / "end")
        return results

    def assert_nothing_is_lost(before, after):
        """What was delivered and what is held add up to what the momentum has made of the input."""
        results, mu = before[0] | after[0], STATEFUL["mu"]
        for name, records in read_checkpoint(jobs.folder / "end").items():
            momentum = owed = 0
            for step, lr in enumerate(RATES):
                total = sum(gradient(SIZE, rank, step) for rank in range(4))
                momentum = mu * momentum + total
                used = RATES[step - 1] if lr is None else lr
                owed += used * (total + mu * momentum - 4 * results[name, step])
            assert_allclose(sum(x["m"] for x in records[:4]), momentum, atol=1e-4)
            assert_allclose(RATES[-1] * sum(x["e"] for x in records), owed, atol=1e-4)

    summed, apart = hosts(partial(save, "summed")), flat(partial(save, "apart"))
    assert_follows_the_reference(hosts(partial(resume, "summed")))
    assert_nothing_is_lost(apart, hosts(partial(resume, "apart")))
    assert_nothing_is_lost(summed, flat(partial(resume, "summed")))


@slow
@pytest.mark.parametrize("start", [bps.push_pull_async, tentative], ids=["final", "tentative"])
@pytest.mark.parametrize("is_given_up", [False, True], ids=["goes on", "given up"])
def test_state_that_a_withdrawn_call_has_handed_over_counts_once(jobs, start, is_given_up):
    """Only the first host has made its first call after a load when all save."""
    run = partial(run_forked, jobs, workers=4, **SMALL_PARTITIONS)

    def resume(is_interrupted):
        rounds([], ["topk"])
        bps.load_state("apart")
        call = partial(start, gradient(SIZE, bps.rank(), 3), "topk", True, 0.1)
        handle = call() if is_interrupted and bps.rank() < 2 else None
        if is_interrupted:
            time.sleep(0.5)
            try:
                is_given_up and stop()
                bps.save_state("during")
            except Stop:
                bps.save_state("during")
        return (handle if handle and not is_given_up else call()).wait()

    run(lambda: (rounds(range(3), ["topk"]), bps.save_state("apart")))
    found, expected = (run(partial(resume, each), hosts=2) for each in (True, False))
    assert_array_equal(found, expected)
    apart, during = (read_checkpoint(jobs.cwd / x)["topk"][:4] for x in ("apart", "during"))
    for key in "me":
        assert_array_equal([x[key] for x in during], [x[key] for x in apart])


def test_a_worker_takes_no_momentum_that_stands_for_a_whole_host(hosts):
    def work():
        rounds(range(3), ["none"])
        saved = bps.broadcast_object(bps.default_job().state_dict()["compression_state"])
        rounds(range(3, 4), ["none"])
        bps.default_job().load_state_dict({"compression_state": saved})
        return bps.push_pull(np.zeros(SIZE, "f4"), "none")

    _, (first_host, *_) = [*reference("none")][2]
    result, kept = hosts(work)[0], first_host.m * STATEFUL["mu"] ** 2 / 4
    assert 0.3 < np.mean(result == 0) < 0.7
    assert_allclose(result[result != 0], kept[result != 0], rtol=1e-5)


@pytest.mark.parametrize("how", ["exception", "handler"])
def test_workers_may_be_interrupted_anywhere_to_save(hosts, tmp_path, how):
    names, seeds = ["onebit", "topk"], range(4 * int(os.environ.get("INTERRUPTS", "1")))

    def work():
        bps.save_state(tmp_path / "empty")
        runs = []

        def save():
            bps.save_state(tmp_path / str(len(runs)))

        interrupter = Interrupter(stop if how == "exception" else save)
        points = interrupter.count(lambda: rounds(range(4), names))
        for seed in seeds:
            bps.load_state(tmp_path / "empty")
            try:
                interrupter.run(partial(rounds, range(4), names, results := {}), points, seed)
            except Stop:
                save()
            runs.append(results)
        return runs

    everyone, ends = hosts(work), {name: [x for _, x in reference(name)] for name in names}
    for seed in seeds:
        if how == "handler":
            assert_follows_the_reference([runs[seed] for runs in everyone])
        for name, (*workers, server) in read_checkpoint(tmp_path / str(seed)).items():
            (count,) = {record["round"] for record in (*workers, server)}
            *expected, on_server = ends[name][count - 1]
            assert_allclose(server["e"], on_server.e, atol=5e-5)
            for ranks, end in zip(HOSTS, expected, strict=True):
                for key in "me":
                    found = sum(workers[rank][key] for rank in ranks)
                    assert_allclose(found, getattr(end, key), atol=5e-5, err_msg=f"{seed} {key}")


@pytest.mark.parametrize("odd", [0, 1], ids=["first", "second"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("leaves", "left while 'w' was waiting for it"),
        pytest.param("size", "disagree on 'w' in round 1: the shape", marks=slow),
        pytest.param("call", "disagree on 'w' in round 1: the call", marks=slow),
        pytest.param("name", "workers wait|waits for", marks=slow),
    ],
)
def test_a_neighbour_that_makes_another_call_is_named(jobs, odd, fault, message):
    def work():
        stalls.PATIENCE_SECONDS = bps.default_job().engine.pipeline.stall_reporter.patience = 0.2
        calls = {
            "leaves": bps.shutdown,
            "size": lambda: bps.push_pull(np.ones(99), "w"),
            "call": lambda: bps.allgather(np.ones(100), "w"),
            "name": lambda: bps.push_pull(np.ones(100), "v"),
        }
        try:
            bps.push_pull(np.ones(100), "w")  # a slow worker hears of the fault here already
            calls[fault]() if bps.rank() == odd else bps.push_pull(np.ones(100), "w")
        except (bps.JobError, bps.MismatchError) as error:
            return str(error)

    for rank, said in enumerate(run_forked(jobs, work, 4, hosts=2, BPSCOMPRESS_TIMEOUT=20)):
        if (rank, fault) != (odd, "leaves"):
            assert f"worker {odd}" in said
            assert any(each in said for each in message.split("|"))


def test_calls_that_a_save_has_found_unmatched_let_the_workers_exit(hosts, tmp_path):
    def work():
        handles = [bps.push_pull_async(np.ones(100), f"{bps.rank()}/{i}") for i in range(4)]
        bps.save_state(tmp_path)
        bps.shutdown()
        for handle in handles:
            with pytest.raises(bps.Error, match="withdrawn"):
                handle.wait()

    hosts(work)


@slow
@pytest.mark.parametrize("why", ["switched off", "out of reach"])
def test_a_host_whose_workers_are_not_linked_sends_for_each(cluster, why):
    cluster.variables |= {"BYTEPS_LOCAL_SIZE": 2, "BPSCOMPRESS_SECRET": "s" * 32} | SMALL_PARTITIONS
    command, workers = cluster.jobs.worker_command(partial(rounds, range(4), ["topk"])), []
    cluster.scheduler(), cluster.server()
    for rank in range(4):
        place = {"DMLC_ROLE": "worker", "DMLC_WORKER_ID": rank // 2, "BYTEPS_LOCAL_RANK": rank % 2}
        own = [*command]
        if rank == 1 and why == "switched off":
            place["BPSCOMPRESS_HOST_SUM"] = "off"
        elif rank == 1:
            own[2] = _OUT_OF_REACH + own[2]
        workers.append(cluster.start(own, **place))
    assert [each.ended()[0] for each in workers] == [0] * 4
    assert ("cannot reach each other" in workers[0].output) == (why == "out of reach")
    assert_follows_the_reference(cluster.jobs.results(command, 4), [(0,), (1,), (2, 3)], 1e-6)


def test_local_steps_average_within_each_host_first(hosts):
    def work():
        found = {}
        for name, recipe in RECIPES.items():
            model = Model(*recipe, label=name)
            found[name] = model.train(range(7 + 5 * (bps.rank() != 1)), finish=True)
        model, before = Model(TOPK, label="bytes"), bps.stats()
        for step in range(3):
            model.weights += np.nan if (step, bps.rank()) == (1, 2) else 0
            own = model.train([step])
        sent = {name: x.sent_bytes for name, x in bps.stats().tensors.items() if "host()" in name}
        return found, own, sum(sent.values()), bps.stats().raw_bytes - before.raw_bytes

    found, own, sent, raw_bytes = zip(*hosts(work), strict=True)
    for name in RECIPES:
        assert len({each[name].tobytes() for each in found}) == 1
    for name in "local SGD", "DiLoCo":  # these are linear, so it is as if there were no hosts
        assert_allclose(found[0][name], plain(name, (12, 7, 12, 12))[1], atol=2e-6)
    assert np.isfinite(own).all()
    assert_array_equal(own[0], own[1])
    assert_array_equal(own[2], own[3])
    assert not any(sent)
    assert max(raw_bytes) < 1.1 * 3 * 4 * 600


def test_a_host_with_local_steps_acts_as_one_worker_with_their_mean_update(hosts, jobs):
    def work(ranks_of):
        model = Model(*RECIPES["every step"])
        for step in range(9):
            model.algorithm.before_step()
            moves = [update(model.weights, rank, step) for rank in ranks_of(bps.rank())]
            model.weights += np.mean(moves, 0)
            model.algorithm.after_step()
        return model.weights

    expected = run_forked(jobs, partial(work, HOSTS.__getitem__), 2, **SMALL_PARTITIONS)
    assert_allclose(hosts(partial(work, lambda rank: [rank]))[::2], expected, atol=2e-6)


@slow
@pytest.mark.parametrize(
    ("codec", "options"),
    [(TOPK, {"residual_decay": 1}), ({"compressor": "dithering", "k": 2}, {})],
    ids=["residuals", "random numbers"],
)
def test_local_steps_lose_nothing_when_neighbours_load_different_state(jobs, codec, options):
    """The second worker has sent one round more than the others."""
    moves = np.random.default_rng(0).standard_normal((4, 12, 600), "f4")
    saved_at = [5, 6, 5, 5] if not options else [5] * 4

    def train(steps):
        model = Model(codec, {"every": 2, "delay": 1, "outer_lr": 1, "fragments": 1} | options)
        for step in steps:
            model.algorithm.before_step()
            model.weights += moves[bps.rank(), step]
            model.algorithm.after_step()
        return model

    def before():
        model = train(range(saved_at[bps.rank()]))
        bps.save_state("apart")
        return model.weights

    def after():
        bps.load_state("apart")
        return train(range(saved_at[bps.rank()], 12)).train([], finish=True)

    run_forked(jobs, before, 4)
    assert_allclose(run_forked(jobs, after, 4, hosts=2)[0], 0.5 + moves.sum(1).mean(0), atol=0.1)


@slow
def test_the_wait_for_a_neighbour_counts_as_waiting(jobs):
    def work():
        model = Model(*RECIPES["every step"])
        model.algorithm.start()
        time.sleep(2 * (bps.rank() == 1))
        model.train([0])
        waited = model.algorithm.waited
        model.train([], finish=True)
        return waited

    assert run_forked(jobs, work, 4, hosts=2)[0] > 0.5


@slow
def test_neighbours_may_work_on_different_numbers_of_partitions_at_once(jobs):
    """As when only one of them has room on its GPU for the agreed weights."""

    def work():
        Space.batch_size = 2**26 if bps.rank() == 1 else 1
        return Model(*RECIPES["DiLoCo"]).train(range(6), finish=True)

    found = run_forked(jobs, work, 4, hosts=2, BYTEPS_PARTITION_BYTES=1000, BPSCOMPRESS_TIMEOUT=10)
    assert_allclose(found, [plain("DiLoCo", (6,) * 4)[1]] * 4, atol=2e-6)
