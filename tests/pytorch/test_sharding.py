"""FSDP2 within islands of two workers, and the exchange between the holders of each shard."""

import copy
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import bpscompress.torch as bps
import nets as n
from bpscompress.torch._packing import pack, unpack
from nets import assert_replicas_match

pytestmark = pytest.mark.xdist_group("torch")
LOCAL_SGD = {"compression_params": "none", "outer_lr": 1, "delay": 0}


def network(seed=0):
    """Its shards are uneven, and one is empty."""
    torch.manual_seed(seed)
    layers = nn.Linear(64, 25), nn.Tanh(), nn.Linear(25, 10)
    net = nn.Sequential(*layers)
    net.gain = nn.Parameter(torch.ones(1))
    net.register_forward_hook(lambda module, _, y: y * module.gain, prepend=True)
    return net


def islands(size=2):
    return init_device_mesh(
        "cpu", (bps.size() // size, size), mesh_dim_names=("replicate", "shard")
    )


def sharded(net, mesh):
    fully_shard(net[0], mesh=mesh["shard"])
    return fully_shard(net, mesh=mesh["shard"])


def whole(net):
    net.reshard()
    return np.concatenate([p.full_tensor().detach().numpy().ravel() for p in net.parameters()])


def train(net, optimizer, steps, data=n.share, clip=None):
    for step in steps:
        optimizer.zero_grad()
        n.loss_of(net, *data(step)).backward()
        if clip:
            nn.utils.clip_grad_norm_(net.parameters(), clip)
        optimizer.step()


@pytest.mark.parametrize("params", [None, n.LOSSLESS], ids=["plain", "momentum"])
def test_gradients_match_one_process_with_the_whole_batch(two, params):
    options, clip = {"momentum": 0.9, "nesterov": True}, None if params else 0.3

    def work():
        net = sharded(network(seed=bps.rank() // 2), mesh := islands())
        bps.broadcast_parameters(net.state_dict(), group=mesh["replicate"])
        sgd = n.sgd(net, **options)
        optimizer = n.wrapped(net, sgd, compression_params=params, group=mesh["replicate"])
        train(net, optimizer, range(5), clip=clip)
        return whole(net)

    net = network()
    train(net, n.sgd(net, **options), range(5), n.batch, clip)
    assert_replicas_match(two.run(work, 4), n.weights(net))


@pytest.mark.slow("pytorch")
@pytest.mark.parametrize("how", ["counted", "unsynced", "one pass", "discarded"])
def test_accumulation_and_discarded_gradients(two, how):
    def work():
        net = sharded(network(), mesh := islands())
        passes = 2 if how in ("counted", "discarded") else 1
        options = {"backward_passes_per_step": passes, "group": mesh["replicate"].get_group()}
        optimizer = n.wrapped(net, compression_params="topk k=100%", **options)
        for step in range(3):
            for _ in range(step * (how == "discarded")):
                n.loss_of(net, *n.share(99)).backward()
            net.zero_grad()
            if how == "one pass":
                sum(n.loss_of(net, *n.share(2 * step + i)) for i in range(2)).backward()
            else:
                for i in range(2):
                    net.set_requires_gradient_sync(bool(i) or how != "unsynced")
                    n.loss_of(net, *n.share(2 * step + i)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return whole(net)

    optimizer = n.sgd(net := network())
    for step in range(3):
        optimizer.zero_grad()
        sum(n.loss_of(net, *n.batch(2 * step + i)) for i in range(2)).backward()
        optimizer.step()
    assert_replicas_match(two.run(work, 4), n.weights(net))


def test_local_steps_match_one_process_and_lend_the_agreed_weights(two):
    def work():
        net = sharded(network(seed=bps.rank() // 2), mesh := islands())
        optimizer, losses = n.sgd(net), []
        with bps.LocalSteps(net, optimizer, 1, **LOCAL_SGD, group=mesh["replicate"]):
            train(net, optimizer, range(4))
        found = whole(net)
        with bps.LocalSteps(net, optimizer, 50, **LOCAL_SGD, group=mesh["replicate"]) as sync:
            train(net, optimizer, range(2))
            with torch.no_grad():
                losses.append(n.loss_of(net, *n.batch(9)).item())
                with sync.agreed():
                    losses.append(n.loss_of(net, *n.batch(9)).item())
                losses.append(n.loss_of(net, *n.batch(9)).item())
        return found, losses

    net = network()
    train(net, n.sgd(net), range(4), n.batch)
    results = two.run(work, 4)
    assert_replicas_match([found for found, _ in results], n.weights(net))
    for _, (before, agreed, after) in results:
        assert agreed == pytest.approx(n.loss_of(net, *n.batch(9)).item(), abs=1e-5)
        assert before == after != agreed


def resumable(way, folder, steps, load=False, island=2, **planner):
    net = sharded(network(), mesh := islands(island))
    optimizer, group = torch.optim.AdamW(net.parameters(), 0.01), mesh["replicate"]
    if way == "gradients":
        optimizer = n.sgd(net, momentum=0.9)
    params = {"gradients": "topk k=10% momentum=nesterov", "updates": "topk k=10%"}.get(way)
    if params:
        optimizer = n.wrapped(net, optimizer, compression_params=params, group=group)
    sync = None if params else bps.LocalSteps(net, optimizer, 2, group=group)

    def state():
        found = dict(zip(("model", "optimizer"), get_state_dict(net, optimizer), strict=True))
        return found | ({"sync": sync} if sync else {})

    if load:
        dcp.load(found := state(), checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(**planner))
        loaded = {"model_state_dict": found["model"], "optim_state_dict": found["optimizer"]}
        set_state_dict(net, optimizer, **loaded)
    with sync or torch.enable_grad():
        for step in steps:
            train(net, optimizer, [step])
            if step == 3 and not load:
                with sync.agreed() if sync else torch.enable_grad():
                    dcp.save(state(), checkpoint_id=folder)
    return whole(net), n.loss_of(net, *n.batch(99, size=500)).item()


@n.cases([("local",)], way=["local", "gradients", "updates"])
def test_a_distributed_checkpoint_resumes_with_the_same_bits(two, tmp_path, way):
    first = two.run(lambda: resumable(way, tmp_path, range(7)), 4)
    second = two.run(lambda: resumable(way, tmp_path, range(4, 7), load=True), 4)
    assert_replicas_match([weights for weights, _ in first + second], first[0][0], atol=0)
    assert first[0][1] < n.loss_of(network(), *n.batch(99, size=500))


@pytest.mark.slow("pytorch")
@pytest.mark.parametrize("way", ["local", "gradients", "updates"])
def test_a_distributed_checkpoint_resumes_with_more_islands(two, tmp_path, way):
    (expected, _), *_ = two.run(lambda: resumable(way, tmp_path, range(7)), 4)
    found = two.run(lambda: resumable(way, tmp_path, range(4, 7), True, allow_partial_load=True), 6)
    assert len({weights.tobytes() for weights, _ in found}) == 1
    start = n.weights(network())
    assert np.linalg.norm(found[0][0] - expected) < 0.6 * np.linalg.norm(start - expected)


@pytest.mark.slow("pytorch")
@pytest.mark.parametrize("way", ["local", "gradients", "updates"])
def test_with_islands_of_another_size_it_goes_on_from_the_model(two, tmp_path, way):
    (unbroken, _), *_ = two.run(lambda: resumable(way, tmp_path, range(7)), 4)
    options = {"load": True, "island": 1, "allow_partial_load": True}
    (found, loss), (other, _) = two.run(lambda: resumable(way, tmp_path, range(4, 7), **options))
    assert_array_equal(found, other)
    assert loss < n.loss_of(network(), *n.batch(99, size=500))
    start = n.weights(network())
    assert abs(found - start).max() < 2 * abs(unbroken - start).max()  # no step is out of scale


@pytest.mark.parametrize(("outer", "inner"), [(1, 4), (4, 1), (2, 3)])
@pytest.mark.parametrize(("before", "after"), [(2, 4), (1, 3), (3, 2)])
def test_in_any_mesh_a_job_of_another_size_finds_each_shards_state(outer, inner, before, after):
    def members(replicas):
        mesh = np.arange(outer * replicas * inner).reshape(outer, replicas, inner)
        for shard, ranks in enumerate(mesh.swapaxes(1, 2).reshape(-1, replicas).tolist()):
            job = SimpleNamespace(size=mesh.size)
            group = SimpleNamespace(ranks=ranks, size=replicas, engine=job)
            yield from ((shard, rank, group) for rank in ranks)

    saved = {}
    for shard, rank, group in members(before):
        saved |= pack(np.array([shard], np.uint8), rank, group)
    for shard, rank, group in members(after):
        assert unpack(saved, rank, group).tolist() == [shard]


@pytest.mark.slow("pytorch")
@pytest.mark.parametrize("way", ["updates", "sync.load_state_dict", "model.load_state_dict"])
def test_an_evaluation_that_leaves_the_weights_whole_changes_nothing(two, way):
    def run(mesh, evaluates):
        torch.manual_seed(0)
        net, group = fully_shard(nn.Linear(64, 10), mesh=mesh["shard"]), mesh["replicate"]
        optimizer, sync = torch.optim.Adam(net.parameters(), 0.01), None
        if way == "updates":
            optimizer = n.wrapped(net, optimizer, compression_params="topk k=10%", group=group)
        else:
            sync = bps.LocalSteps(net, optimizer, 2, group=group)
        with sync or torch.enable_grad():
            holder = sync if way.startswith("sync") else net
            saved = copy.deepcopy(holder.state_dict())
            for step in range(5):
                train(net, optimizer, [step])
                if evaluates:
                    n.accuracy(net)
                if sync and step == 2:
                    holder.load_state_dict(saved)
        return whole(net)

    for plain, evaluated in two.run(lambda: [run(islands(), x) for x in (False, True)], 4):
        assert_array_equal(evaluated, plain)


def test_the_state_is_as_sharded_as_the_parameters(two):
    def work():
        sizes = []
        for shards in (True, False):
            net, mesh = n.mlp(hidden=400), islands()
            optimizer = n.sgd(sharded(net, mesh) if shards else net)
            with bps.LocalSteps(net, optimizer, group=mesh["replicate"]) as sync:
                (saved,), _ = sync.state_dict()["compression_state"].values()
            sizes.append(len(saved))
        return sizes[0] / sizes[1]

    assert_allclose(two.run(work, 4), 0.5, atol=0.01)


@pytest.mark.slow("pytorch")
def test_ddp_within_an_island_goes_on_under_local_steps(two):
    def work():
        mesh = islands()
        ddp = DistributedDataParallel(net := n.mlp(), process_group=mesh["shard"].get_group())
        with bps.LocalSteps(ddp, sgd := n.sgd(net), 1, **LOCAL_SGD, group=mesh["replicate"]):
            n.train(ddp, sgd, 4)
        return n.weights(net)

    assert_replicas_match(two.run(work, 4), n.train(net := n.mlp(), n.sgd(net), 4, n.batch))


@pytest.mark.slow("pytorch")
def test_the_hook_averages_over_the_process_group_of_its_model(two):
    def work():
        options = {"process_group": islands()["replicate"].get_group()}
        ddp, sgd = n.distributed("hook", net := n.mlp(), n.sgd(net), "topk k=100%", **options)
        half = bps.rank() % 2
        return n.train(ddp, sgd, 3, lambda step: n.batch(step + 10 * half, bps.rank() // 2, 2))

    found = two.run(work, 4)
    for half in range(2):
        expected = n.train(net := n.mlp(), n.sgd(net), range(10 * half, 10 * half + 3), n.batch)
        assert_replicas_match(found[half::2], expected)


def test_what_cannot_work_is_refused_by_name(two):
    def work():
        from torch.distributed.fsdp import FullyShardedDataParallel

        net, hybrid = sharded(network(), mesh := islands()), fully_shard(n.mlp(), mesh=mesh)
        older = FullyShardedDataParallel(n.mlp(), device_id=torch.device("cpu"))
        zero = n.mlp()
        zero[0].weight.ds_id = 0  # as DeepSpeed marks the parameters that it has partitioned
        crossed, _ = dist.new_subgroups_by_enumeration([[0, 3], [1, 2]])
        cases = [
            (net, None, "already spreads"),
            (net, mesh["shard"], "already spreads"),
            (hybrid, mesh["replicate"], "already spreads or averages"),
            (net, mesh, "one dimension of a mesh"),
            (net, crossed, "the workers differ: .* is part"),
            (net, "replicate", "takes a process group"),
            (net, dist.GroupMember.NON_GROUP_MEMBER, "not in the group"),
            (older, None, "FSDP1"),
            (zero, None, "DeepSpeed"),
        ]
        for model, group, message in cases:
            with pytest.raises(bps.ConfigError, match=message):
                n.wrapped(model, group=group)
            with pytest.raises(bps.ConfigError, match=message):
                bps.LocalSteps(model, n.sgd(model), group=group).__enter__()
        with pytest.raises(bps.ConfigError, match="With FSDP2, use"):
            bps.HookState(net)
        with pytest.raises(bps.ConfigError, match="is a DTensor"):
            bps.push_pull(net.gain)
        with pytest.raises(bps.ConfigError, match="is a DTensor"):
            bps.broadcast_optimizer_state(n.sgd(net))

    two.run(work, 4)


@pytest.mark.slow("pytorch")
def test_with_servers_save_state_covers_the_shards(jobs, tmp_path):
    def work():
        where = {"rank": bps.rank(), "world_size": 4}
        dist.init_process_group("gloo", store=dist.FileStore(f"{tmp_path}/store", 4), **where)
        net = sharded(network(), mesh := islands())
        optimizer, found = torch.optim.AdamW(net.parameters(), 0.01), []
        for steps in range(6), range(3, 6):
            with bps.LocalSteps(net, optimizer, group=mesh["replicate"]):
                if steps.start:
                    bps.load_state(tmp_path / "state")
                for step in steps:
                    train(net, optimizer, [step])
                    if step == 2:
                        bps.save_state(tmp_path / "state")
            found.append(whole(net))
        dist.barrier()
        return found

    path = os.pathsep.join([str(Path(__file__).parent), jobs.env()["PYTHONPATH"]])
    results = jobs.run(work, 4, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1, PYTHONPATH=path)
    for first, second in results:
        assert_array_equal(first, results[0][0])
        assert_array_equal(second, first)
