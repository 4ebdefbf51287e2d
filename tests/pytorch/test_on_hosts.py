"""The front end in a job of two hosts, whose workers sum among themselves first."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import bpscompress.torch as bps
import nets as n
from nets import assert_replicas_match

pytestmark = pytest.mark.xdist_group("torch")


@n.cases([("hook",)], way=n.WAYS)
def test_gradients_match_one_process_with_the_whole_batch(two, way):
    def work():
        net = n.mlp()
        model, optimizer = n.distributed(way, net, n.sgd(net, momentum=0.9), n.LOSSLESS)
        n.loss_of(model, *n.share(99)).backward()  # which is thrown away
        return n.train(model, optimizer, 5), bps.stats().tensors["0/0.weight"].sent_bytes

    weights, sent = zip(*two.run(work, 4, hosts=[2, 2]), strict=True)
    net = n.mlp()
    assert_replicas_match(
        weights, n.train(net, n.sgd(net, momentum=0.9, nesterov=True), 5, n.batch)
    )
    assert min(sent[:2]) < 0.02 * max(sent[:2])


@pytest.mark.slow("pytorch")
@pytest.mark.parametrize("params", ["topk k=10%", "powersgd rank=2", "int4", "local"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adam_learns_and_each_workers_state_dict_resumes_with_the_same_bits(two, params, dtype):
    def data(step):
        x, y = n.batch(step, bps.rank(), 4, 96)
        return x.to(dtype), y

    def work():
        net = n.mlp().to(dtype)
        optimizer, found = torch.optim.Adam(net.parameters(), 0.01), []
        if params == "local":
            holders = [net, optimizer, sync := bps.LocalSteps(net, optimizer).__enter__()]
        else:
            holders = [net, optimizer := n.wrapped(net, optimizer, compression_params=params)]
        n.train(net, optimizer, 40, data)
        saved = copy.deepcopy([each.state_dict() for each in holders])
        for _ in range(2):
            found.append(n.train(net, optimizer, range(40, 45), data))
            for each, state in zip(holders, copy.deepcopy(saved), strict=True):
                each.load_state_dict(state)
        if params == "local":
            sync.__exit__(None, None, None)
        return found, n.weights(net), n.accuracy(net.float())

    results = two.run(work, 4, hosts=[2, 2])
    for (first, second), last, accuracy in results:
        assert_array_equal(first, second)
        assert_array_equal(last, results[0][1])
        assert accuracy > 0.7


@pytest.mark.slow("pytorch")
def test_one_workers_update_that_is_not_finite_spares_its_neighbour(two):
    def work():
        optimizer = torch.optim.Adam((net := n.mlp()).parameters(), 0.01)
        optimizer = n.wrapped(net, optimizer, compression_params="topk k=50%")
        n.train(net, optimizer, 2)
        if bps.rank() == 1:
            optimizer.state[net[0].weight]["exp_avg"][0, 0] = torch.nan
        return n.train(net, optimizer, range(2, 3)), float(optimizer.state[net[0].weight]["step"])

    weights, steps = zip(*two.run(work, 4, hosts=[2, 2]), strict=True)
    assert np.isfinite(weights).all()
    assert steps == (3, 0, 3, 3)


@pytest.mark.slow("pytorch")
def test_a_host_sends_each_of_powersgds_factors_once(two):
    def work():
        net = n.mlp(hidden=200)
        n.train(net, n.wrapped(net, compression_params="powersgd rank=4"), 10)
        return [bps.stats().tensors[f"0/{factor}()"].sent_bytes for factor in "pq"]

    first, second, *_ = two.run(work, 4, hosts=[2, 2])
    assert (np.add(first, second) < 1.1 * np.maximum(first, second)).all()
