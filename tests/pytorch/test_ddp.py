"""The many ways in which scripts and frameworks use DistributedDataParallel."""

import contextlib
import copy
import io

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bpscompress.torch as bps
import nets as n
from nets import LOSSLESS, assert_replicas_match

pytestmark = pytest.mark.xdist_group("torch")
NESTEROV = {"momentum": 0.9, "nesterov": True}


def equals_one_process(ranks, script):
    """`script` takes a way and a source of batches, and returns the weights."""
    assert_replicas_match(ranks.run(lambda: script("hook", n.share)), script("alone", n.batch))


@n.cases(first=["DDP", "optimizer"], quick=[("optimizer",)])
def test_a_distributed_optimizer_in_ddp_exchanges_once_and_compressed(two, first):
    def run(in_ddp):
        net, params = n.mlp(), "topk k=5% momentum=nesterov"
        model = DistributedDataParallel(net) if in_ddp and first == "DDP" else net
        for steps in (range(3), range(3, 6)):  # a second optimizer takes over
            optimizer = bps.DistributedOptimizer(
                n.sgd(net, **NESTEROV),
                backward_passes_per_step=2 - in_ddp,
                compression_params=params,
            )
            model = DistributedDataParallel(net) if in_ddp and model is net else model
            for step in steps:
                optimizer.zero_grad()
                with model.no_sync() if in_ddp else contextlib.nullcontext():
                    n.loss_of(model, *n.share(step)).backward()
                n.loss_of(model, *n.share(100 + step)).backward()
                optimizer.step()
        assert not in_ddp or model._get_ddp_logging_data()["comm_hook"] == "compression_hook"
        return n.weights(net)

    def work():
        results = run(True), run(False)
        raw = {x.raw_bytes for name, x in bps.stats().tensors.items() if name.endswith("(3)")}
        assert raw == {3 * 40}
        return results

    (first_ranks, without_ddp), (second_ranks, _) = two.run(work)
    assert_replicas_match([first_ranks, second_ranks], without_ddp, 0)


@pytest.mark.slow("pytorch")
def test_one_optimizer_over_two_ddp_models_and_a_loose_parameter_exchanges_each_once(two):
    def run(in_ddp):
        net, gain = n.mlp(), nn.Parameter(torch.ones(10))
        optimizer = bps.DistributedOptimizer(
            torch.optim.SGD([*net.parameters(), gain], 0.1, 0.9),
            compression_params="topk k=20% momentum=nesterov",
        )
        first, last = (DistributedDataParallel(x) if in_ddp else x for x in (net[:2], net[2]))
        for step in range(4):
            optimizer.zero_grad()
            n.loss_of(lambda x: gain * last(first(x)), *n.share(step)).backward()
            optimizer.step()
        return np.r_[n.weights(net), gain.detach()]

    assert_replicas_match(two.run(lambda: run(True)), two.run(lambda: run(False))[0], 0)


@n.cases(why=["hook already", "lacks 2.weight", "op=Sum", "several"], quick=[("hook already",)])
def test_where_the_two_cannot_share_an_exchange_the_error_says_what_to_write(two, why):
    def work():
        model = DistributedDataParallel(net := n.mlp())
        if "hook" in why:
            model.register_comm_hook(bps.HookState(model, "int4"), bps.compression_hook)
        parts = {"lacks 2.weight": [net[0]], "several": [net[0], net[2]]}.get(why, [net])
        op = bps.Sum if "Sum" in why else bps.Average
        optimizers = [bps.DistributedOptimizer(n.sgd(part), op=op) for part in parts]
        with pytest.raises(bps.ConfigError, match=f"{why}.*register_comm_hook"):
            n.train(model, optimizers[0], 1)
        return n.weights(net)

    assert_replicas_match(two.run(work), n.weights(n.mlp()), 0)


@n.cases(view=[False, True], quick=[(True,)])
def test_a_static_graph_with_two_types_and_an_unused_layer(two, view):
    def script(way, data):
        net = n.mlp()
        net[2].double().register_forward_pre_hook(lambda _, x: x[0].double())
        net[0].unused = nn.Linear(2, 2)
        options = {"static_graph": True, "gradient_as_bucket_view": view}
        return n.train(
            *n.distributed(way, net, n.sgd(net, **NESTEROV), LOSSLESS, **options), 5, data
        )

    equals_one_process(two, script)


@n.cases(
    options=[{}, {"find_unused_parameters": True}, {"static_graph": True}],
    when=[0, 3],
    quick=[({}, 3)],
)
def test_a_layer_that_is_unfrozen_after_ddp_was_built_is_exchanged(two, options, when):
    def script(way, data):
        net = n.mlp()
        net[0].requires_grad_(False)
        model = DistributedDataParallel(net, **options) if way == "hook" else net
        net[0].requires_grad_(not when)
        optimizer = n.sgd(net, **NESTEROV)
        if way == "hook":
            state = bps.HookState(model, LOSSLESS, optimizer)
            model.register_comm_hook(state, bps.compression_hook)
        n.train(model, optimizer, when, data)
        net[0].requires_grad_(True)
        return n.train(model, optimizer, range(when, 6), data)

    equals_one_process(two, script)


@pytest.mark.parametrize("change", ["added", "unfrozen"])
def test_a_layer_that_ddp_cannot_exchange_is_named(two, change):
    def work():
        net = n.mlp()
        net[0].requires_grad_(False)
        model, optimizer = n.distributed("hook", net, n.sgd(net), find_unused_parameters=True)
        n.train(model, optimizer, 1)
        if change == "added":
            net[0] = nn.Linear(64, 24)
        else:
            net.requires_grad_(False)[0].requires_grad_(True)
        with pytest.raises(bps.ConfigError, match=rf"0\.\w+ was {change} after DDP was built"):
            n.train(model, optimizer, 1)

    two.run(work)


@n.cases(how=["deepcopy", "pickle"], quick=[("pickle",)])
def test_a_copy_of_the_model_is_evaluated_but_trains_only_with_a_hook_of_its_own(two, how):
    def work():
        def copied():
            torch.save(model, file := io.BytesIO())
            file.seek(0)
            return (
                copy.deepcopy(model) if how == "deepcopy" else torch.load(file, weights_only=False)
            )

        model, optimizer = n.distributed("hook", net := n.mlp(), n.sgd(net), "topk")
        twin = copied()
        assert n.accuracy(twin) == n.accuracy(net)
        with pytest.raises(bps.ConfigError, match=r"is a copy.*register_comm_hook"):
            n.train(twin, n.sgd(twin), 1)
        twin = copied()
        twin(n.batch(0)[0])
        twins = n.sgd(twin)
        twin.register_comm_hook(bps.HookState(twin, "topk", twins), bps.compression_hook)
        return n.train(twin, twins, 3), n.train(model, optimizer, 3)

    np.testing.assert_array_equal(*two.run(work)[1])


@n.cases(compiled=[False, True], quick=[(False,)])
def test_the_python_reducer_gives_the_results_of_the_usual_one(two, compiled):
    def run(mode):
        autograd = compiled and mode == "python_reducer"
        with n.compiler_settings(optimize_ddp=mode, compiled_autograd=autograd):
            model, optimizer = n.distributed("hook", net := n.mlp(), n.sgd(net), "topk k=5%")
            train = torch.compile(n.train, backend="eager") if autograd else n.train
            batches = [n.share(step) for step in range(3)]
            weights = train(model, optimizer, 3, batches.__getitem__)
        return weights

    (first, usual), (second, _) = two.run(lambda: (run("python_reducer"), run(True)))
    assert_replicas_match([first, second], usual)


@pytest.mark.slow("pytorch")
def test_over_servers_ranks_may_join_with_unused_parameters_and_gather_into_one_tensor(jobs):
    def work():
        net = n.mlp()
        net[0].unused = nn.Linear(2, 2)
        model = bps.parallel.DistributedDataParallel(net, find_unused_parameters=True)
        with model.join():
            n.train(model, n.sgd(net), 2 + 2 * bps.rank(), n.batch)
        # SyncBatchNorm runs only on a GPU. These are its calls on a group that is not Gloo's.
        group, both = dist.group.WORLD, torch.empty(1, 4)
        assert group._get_backend_name() != "gloo"
        dist.all_gather_single(both, torch.full((2,), 1.0 + bps.rank()), group, async_op=False)
        dist.all_reduce(both, dist.ReduceOp.SUM, group, async_op=False)
        assert both.tolist() == [[2, 2, 4, 4]]
        return n.weights(net)

    net = n.mlp()
    net[0].unused = nn.Linear(2, 2)
    n.train(net, n.sgd(net), 2, n.batch)
    assert_replicas_match(jobs.run(work), n.train(net, n.sgd(net, lr=0.05), range(2, 4), n.batch))
