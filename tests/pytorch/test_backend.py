"""The torch backend: the servers' bits with no server, under torchrun and when ranks fail."""

import ctypes
import os
import re
import signal
import sys
import time
from functools import partial
from unittest import mock

import numpy as np
import pytest
from ways import WAYS, going

import bpscompress as bps
from bpscompress.bench.network import network
from interrupting import contents_of
from jobs import (
    APART,
    BIN,
    BPSCOMPRESS,
    ROOT,
    assert_all_fail,
    free_port,
    needs_namespaces,
    wait_until,
)
from ranks import output_of, variables_for
from reference import CODECS, STATEFUL, gradient
from rounds import SIZE, SMALL_PARTITIONS, all_codecs, assert_all_codecs_follow_the_arithmetic

pytestmark = pytest.mark.xdist_group("torch")
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}


def torchrun(ranks, *options, host="127.0.0.1", port=None):
    meeting = f"--master-addr={host}", f"--master-port={port or free_port()}"
    return [BIN / "torchrun", f"--nproc-per-node={ranks}", *meeting, *options, "--no-python"]


near_and_apart = pytest.mark.parametrize("way", [{}, APART], ids=["near", "apart"])
every_way = pytest.mark.parametrize("way", WAYS)


@every_way
def test_every_codec_follows_the_arithmetic_in_any_order_of_submission(two, way):
    results = two.run(going(way, all_codecs), 3, **SMALL_PARTITIONS)
    assert_all_codecs_follow_the_arithmetic(results)


def test_a_rank_that_waits_for_its_kernels_goes_on_when_they_are_done(two):
    def work():
        bps.declare("first", compressor="onebit")
        sums = []
        with mock.patch("bpscompress.transport.all_to_all._PAUSE_WHILE_WORKING", 3600):
            for _ in range(4):
                first = bps.push_pull_async(np.ones(8 * 10**6, "f4"), "first", average=False)
                if bps.rank():  # rank 0 then decodes with nothing left to send
                    first.wait()
                sums.append(bps.push_pull(np.ones(1), "second", average=False) + first.wait()[0])
        return np.ravel(sums).tolist()

    assert two.run(going("gloo", work), BPSCOMPRESS_TIMEOUT=20) == [[3] * 4] * 2


@pytest.mark.slow("pytorch")
def test_checkpoints_move_between_the_backends(jobs, two):
    folder, names = jobs.folder / "saved", ["onebit", "topk", "quantize-4"]

    def rounds(steps):
        for name in names:
            bps.declare(name, **CODECS[name], **STATEFUL)
        if steps[0]:
            bps.load_state(folder)
        inputs = [(gradient(SIZE, bps.rank(), i), name, i) for i in steps for name in names]
        results = [bps.push_pull(g, name, lr=1 / (1 + i)).tobytes() for g, name, i in inputs]
        bps.save_state(folder)
        return results

    def run(backend, *steps):
        return backend.run(partial(rounds, steps), **SMALL_PARTITIONS)[0]

    unbroken, saved = run(jobs, *range(6)), contents_of(folder)
    assert run(two, 0, 1) + run(jobs, 2, 3) + run(two, 4, 5) == unbroken
    assert contents_of(folder) == saved


def test_ranks_that_disagree_all_hear_both_sides(two):
    def work():
        with pytest.raises(bps.MismatchError) as caught:
            bps.push_pull(np.ones(5 + (bps.rank() == 2), "f4"), "w")
        return str(caught.value)

    for text in two.run(work, 3):
        assert re.search(r"disagree on 'w'.*\(5,\).*\(6,\)", text, re.DOTALL), text


@every_way
def test_a_rank_that_leaves_waits_for_nobody_and_the_others_keep_their_results(two, tmp_path, way):
    def work():
        handles = [bps.push_pull_async(np.ones(2_000_000, "f4"), str(i), False) for i in range(5)]
        if (rank := bps.rank()) == 1:
            bps.shutdown()
            (tmp_path / "left").touch()
        wait_until((tmp_path / "left").exists, 30)
        if rank == 2:
            with pytest.raises(bps.JobError, match=r"worker 1 .* left while 'late' was waiting"):
                bps.push_pull(np.ones(1), "late")
        return [float(handle.wait().min()) for handle in handles]

    assert two.run(going(way, work), 3) == [[3] * 5] * 3


@pytest.mark.slow("pytorch")
def test_a_rank_that_holds_the_gil_is_waited_for(two):
    def work():
        if bps.rank() == 1:
            ctypes.PyDLL(None).sleep(2)
        return bps.allgather_object(bps.rank())

    assert two.run(work, BPSCOMPRESS_PEER_TIMEOUT=1) == [[0, 1]] * 2


@pytest.mark.slow("pytorch")
@pytest.mark.parametrize(("number", "timeout"), [(signal.SIGKILL, 120), (signal.SIGSTOP, 12)])
@near_and_apart
def test_a_rank_that_is_killed_or_frozen_is_named_by_the_others(cluster, number, timeout, way):
    def work():
        bps.barrier()
        if bps.rank() == 1:
            os.kill(os.getpid(), number)
        while True:
            bps.push_pull(np.ones(10), "w")

    cluster.variables, command = (
        {"BPSCOMPRESS_TIMEOUT": timeout} | way,
        cluster.jobs.worker_command(work),
    )
    ranks = [cluster.start(command, **own) for own in variables_for(3)]
    assert_all_fail(ranks[::2], "worker 1 (", f"pid {ranks[1].pid}) died")


def test_a_script_may_make_and_destroy_its_own_group(jobs):
    script = """
import torch, torch.distributed as dist, bpscompress.torch as bps
dist.init_process_group("gloo")
bps.init()
own = bps.allreduce_async(torch.tensor(bps.rank() + 1.0))
dist.all_reduce(theirs := torch.tensor(bps.rank() + 1.0))
dist.destroy_process_group()
late = bps.allgather_object(bps.local_rank())
print(f"got {bps.synchronize(own)} {theirs} {late} {bps.local_size()} {bps.stats().servers}")
"""
    command = [*torchrun(2), sys.executable, "-c", script]
    done = jobs.call(command, BPSCOMPRESS_SECRET="a phrase of some length", **ON_LOOPBACK)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("got 1.5 3.0 [0, 1] 2 0") == 2


SPAWNING = """
import os, numpy as np, torch.distributed as dist, torch.multiprocessing as mp, bpscompress as bps

def work(rank):
    early = os.environ["EARLY"] == "1"
    early and bps.init()
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    bps.init()
    print(f"sum {bps.push_pull(np.ones(1), 'w', False)} of {bps.size()};", flush=True)

mp.start_processes(work, nprocs=2, start_method="fork")
"""


@pytest.mark.slow("pytorch")
@pytest.mark.parametrize("early", [0, 1])
def test_workers_that_one_task_of_srun_spawns_train_together_or_stop(jobs, early):
    task = {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
    done = jobs.call([sys.executable, "-c", SPAWNING], EARLY=early, **task, **ON_LOOPBACK)
    assert (done.returncode, done.stdout.count("sum [2.] of 2;")) == ((1, 0) if early else (0, 2))
    assert ("Call init() after init_process_group()" in done.stderr) == bool(early)


@pytest.mark.slow("pytorch")
@needs_namespaces
def test_on_several_hosts_each_sends_at_most_twice_its_payloads(cluster):
    """A rank sends the others their shares of its payloads, and the results of its own share. An
    all-gather would send three times its payloads here, and more with each rank."""

    def work():
        from bpscompress.bench.steps import Meter

        meter = Meter(os.environ["GLOO_SOCKET_IFNAME"])
        bps.barrier()
        before = meter.read()
        for handle in [bps.push_pull_async(np.ones(1000, "f4"), str(i)) for i in range(1000)]:
            handle.wait()
        bps.barrier()
        sent = meter.read() - before
        return (bps.rank(), bps.local_size(), bps.cross_rank()), sent, all_codecs()

    command, cluster.variables = cluster.jobs.worker_command(work), SMALL_PARTITIONS
    with network(1e9, 4) as hosts:
        for number, host in enumerate(hosts):
            place = "--nnodes=4", f"--node-rank={number}"
            launcher = torchrun(1, *place, host=hosts[0].address, port=9000)
            cluster.start([*launcher, *command], host, GLOO_SOCKET_IFNAME=host.interface)
        assert [launcher.wait(200) for launcher in cluster.roles] == [0] * 4
    places, sent, results = zip(*cluster.jobs.results(command, 4), strict=True)
    assert places == tuple((rank, 1, rank) for rank in range(4))
    assert all(1.5 * 4e6 < each < 2 * 4e6 for each in sent), sent
    assert_all_codecs_follow_the_arithmetic(results)


@pytest.mark.slow("pytorch")
def test_torchrun_restarts_the_hooks_example_which_ends_with_the_same_bits(jobs, two):
    example = [sys.executable, ROOT / "examples/pytorch_ddp.py", "--epochs=4", "--crash-at=3"]
    restarted = jobs.call([*torchrun(2, "--max-restarts=1"), *example], **ON_LOOPBACK)
    assert restarted.returncode == 0, restarted.stderr
    assert "going on from epoch 2" in restarted.stdout
    calm, _ = two.run(
        partial(output_of, "pytorch_ddp.py", "--epochs=4", "--folder", jobs.folder / "calm"),
        BYTEPS_MIN_COMPRESS_BYTES="",
    )
    assert float(re.findall(r"accuracy ([\d.]+)%", calm)[-1]) > 85
    assert re.search(r"weights \w+", calm)[0] in restarted.stdout


def test_with_servers_bytepss_ddp_and_the_optimizer_give_the_same_bits_as_without(jobs, two):
    def work():
        import torch

        import bpscompress.torch as front
        import nets as n

        torch.set_num_threads(1)
        net = torch.nn.Sequential(n.mlp(bps.rank()), torch.nn.BatchNorm1d(10))
        options = {"compression_params": n.ONEBIT, "find_unused_parameters": True}
        model = front.parallel.DistributedDataParallel(net, **options)
        hooked = n.train(model, n.sgd(net), 4).tobytes()
        torch.distributed.barrier()
        torch.distributed.all_reduce(
            most := torch.tensor(bps.rank()), torch.distributed.ReduceOp.MAX
        )
        assert most == 1
        wrapped = n.distributed("optimizer", net := n.mlp(bps.rank()), n.sgd(net), n.TOPK)
        return hooked, n.train(*wrapped, 4).tobytes()

    assert len({*jobs.run(work, 2, 2, BYTEPS_MIN_COMPRESS_BYTES=0), *two.run(work)}) == 1


@pytest.mark.slow("pytorch")
def test_the_optimizers_example_learns(two):
    output, _ = two.run(partial(output_of, "pytorch_optimizer.py"), BYTEPS_MIN_COMPRESS_BYTES="")
    assert float(re.findall(r"accuracy ([\d.]+)%", output)[-1]) > 85
    assert float(re.search(r"([\d.]+) times fewer bytes", output)[1]) > 15


@pytest.mark.slow("pytorch")
def test_doctor_reads_torchruns_variables_and_servers_are_refused_without_theirs(jobs):
    variables = variables_for(2)[1] | {"TORCHELASTIC_RUN_ID": "none"}
    done = jobs.call([BPSCOMPRESS, "doctor"], **variables)
    assert done.returncode == 0, done.stdout
    assert "worker 1 of 2" in done.stdout
    done = jobs.call([sys.executable, "-c", "import bpscompress as b; b.init('ps')"], **variables)
    assert "ConfigError: torchrun starts no servers" in done.stderr


@pytest.mark.slow("pytorch")
def test_a_rank_that_never_comes_is_named(cluster):
    cluster.variables = {"BPSCOMPRESS_TIMEOUT": 3}
    began = time.monotonic()
    alone = cluster.start(cluster.jobs.worker_command(bps.barrier), **variables_for(2)[0])
    assert_all_fail([alone], "join")
    assert time.monotonic() - began > 3


@pytest.mark.parametrize("number", [0, 1])
def test_the_manuals_scripts_run(two, number):
    page = (ROOT / "docs/pytorch.md").read_text()
    script = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[number]

    def work():
        import torch

        bps.shutdown()
        torch.distributed.destroy_process_group()
        os.environ["MASTER_PORT"] = str(port)
        exec(script, names := {})
        return next(names["model"].parameters()).detach().numpy().tobytes(), bps.stats().ratio > 2

    port = free_port()
    assert [saves for _, saves in set(two.run(work))] == [True]


@pytest.mark.slow("pytorch")
def test_under_torchruns_own_elasticity_the_state_survives_a_change_of_size(cluster):
    """Top-k sends one element in a round, so nearly all of the first round waits in residuals."""

    def work():
        bps.declare("w", compressor="topk", k=1, ef="vanilla", min_bytes=0)
        values = np.linspace(1, 2, 20, dtype="f4")
        if os.path.exists("total.npy"):
            bps.load_state("saved")
            total, values = np.load("total.npy"), np.zeros_like(values)
        else:
            total = np.zeros_like(values)
        total += bps.push_pull(values, "w")
        bps.save_state("saved")
        if bps.rank() == 0:
            np.save("total.npy", total)
        bps.barrier()
        print("size", bps.size(), flush=True)
        # torchrun notices that a host has gone only by the others' failure.
        wait_until(lambda: any(bps.allgather_object(os.path.exists("stop"))), 200)
        for _ in range(60):
            total += bps.push_pull(np.zeros_like(values), "w")
        assert np.allclose(total, np.linspace(1, 2, 20))
        print("all right", flush=True)

    meeting = "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"
    pace = "--rdzv-conf=last_call_timeout=1,keep_alive_interval=1", "--local-addr=127.0.0.1"
    launcher = BIN / "torchrun", "--nnodes=2:4", "--max-restarts=9", *meeting, *pace, "--no-python"
    command = [*launcher, *cluster.jobs.worker_command(work)]
    cluster.variables = ON_LOOPBACK | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
    first = cluster.start(command)
    time.sleep(3)  # so that it is this one which holds the store
    second = cluster.start(command)
    first.wait_for("size 2")
    third = cluster.start(command)
    third.wait_for("size 3")
    second.terminate()
    wait_until(lambda: "size 2" in third.output, 120)
    (cluster.jobs.cwd / "stop").touch()
    assert [(each.wait(120), "all right" in each.output) for each in (first, third)] == [
        (0, True)
    ] * 2
