"""PowerSGD as a setting of the optimizer and of the hook."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import bpscompress
import bpscompress.torch as bps
import nets as n
from nets import assert_replicas_match

pytestmark = pytest.mark.xdist_group("torch")
both_ways = pytest.mark.parametrize("way", n.WAYS)


def made(way, params="powersgd rank=2", scaler=None):
    return n.distributed(way, net := n.mlp(), n.sgd(net, momentum=0.9), params, scaler)


def test_it_equals_pytorchs_own_hook_from_the_same_first_factors(two):
    """That hook begins with two uncompressed steps, and draws its factors in the third."""

    def work():
        model, optimizer = DistributedDataParallel(net := n.mlp()), n.sgd(net, momentum=0.9)
        state = powerSGD_hook.PowerSGDState(None, 2, 2, min_compression_rate=1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        for step in range(3):
            n.loss_of(model, *n.share(step)).backward()
        state.error_dict[0].zero_()
        first = [np.random.default_rng(0).standard_normal((x, 2), "f4") for x in (24, 64)]
        state.q_memory_dict[0].copy_(torch.from_numpy(np.concatenate(first, axis=None)))
        theirs = n.train(model, optimizer, 8)
        return theirs, [n.train(*made(way), 8) for way in n.WAYS]

    (theirs, first), (_, second) = two.run(work)
    assert_replicas_match(first + second, theirs, 1e-5)


@both_ways
def test_the_statistics_compare_the_factors_with_the_gradients(two, way):
    def work():
        net = n.mlp(hidden=500)
        model, optimizer = n.distributed(way, net, n.sgd(net), "PowerSGD 2")
        before = bps.stats()
        weights = n.train(model, optimizer, 10)
        after = bps.stats()
        return after.raw_bytes - before.raw_bytes, after.sent_bytes - before.sent_bytes, weights

    raw, sent, weights = two.run(work)[0]
    assert raw == pytest.approx(10 * weights.nbytes, rel=0.01)
    assert sent == pytest.approx(10 * 4 * (2 * (564 + 510) + 510), rel=0.1)


@both_ways
def test_a_gradient_that_is_thrown_away_or_overflows_leaves_no_trace(two, way):
    def work():
        model, optimizer = made(way, scaler=(scaler := torch.amp.GradScaler("cpu", 1024)))
        for step in range(6):
            if step == 2:
                scaler.scale(n.loss_of(model, *n.share(99))).backward()
            for overflows in (True, False) if step == 4 else (False,):
                optimizer.zero_grad()
                factor = torch.inf if overflows and bps.rank() else 1
                scaler.scale(n.loss_of(model, *n.share(step)) * factor).backward()
                scaler.step(optimizer)
                scaler.update()
        return n.weights(model), n.train(*made(way), 6), scaler.get_scale()

    for weights, expected, scale in two.run(work):
        assert_array_equal(weights, expected)
        assert scale == 512


def test_passes_that_add_to_a_result_under_ddp_lose_nothing(two):
    """What has been applied plus the residual is all that was computed."""

    def work():
        model, optimizer = n.distributed("hook", net := n.mlp(), n.sgd(net), "powersgd rank=1")
        for step in range(2):
            n.loss_of(model, *n.share(step)).backward()
        optimizer.step()
        return (
            net[0].weight.grad
            + bpscompress.default_job().registry.arrays_of("0/0.weight")["own_residual"]
        )

    net = n.mlp()
    for step in range(2):
        n.loss_of(net, *n.batch(step)).backward()
    np.testing.assert_allclose(sum(two.run(work)) / 2, net[0].weight.grad, atol=1e-6)


@both_ways
def test_it_resumes_from_the_optimizers_state_dict_with_the_same_bits(two, way):
    def work():
        model, optimizer = made(way)
        n.train(model, optimizer, 3)
        saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        again = made(way)
        for each, state in zip(again, saved, strict=True):
            each.load_state_dict(state)
        return n.train(*again, range(3, 7)), n.train(model, optimizer, range(3, 7))

    for resumed, expected in two.run(work):
        assert_array_equal(resumed, expected)


def test_one_workers_residual_without_the_others_is_dropped(two):
    """Alone it is far larger than the workers' mean."""

    def work():
        found = []
        for keeps_first in (True, False):
            n.train(*(both := made("optimizer")), 20)
            for name, state in bpscompress.default_job().registry.arrays().items():
                if bps.rank() or not keeps_first:
                    own = bpscompress.default_job().registry.arrays_of(name)
                    own.clear()
                    own["q"] = state["q"]
            found.append(n.train(*both, 2))
        return found

    np.testing.assert_allclose(*two.run(work)[0], atol=1e-6)


def test_a_matrix_of_that_rank_or_less_comes_through_whole_after_a_step_of_zeros(alone):
    weight = torch.nn.Parameter(torch.zeros(30, 40))
    optimizer = bps.DistributedOptimizer(torch.optim.SGD([weight], 1), compression_params="lowrank")
    generator = torch.Generator().manual_seed(0)
    for rank, size in (0, 1), (1, 1e-25), (1, 1), (4, 1), (4, 1e20):
        left, right = (torch.randn(x, rank, generator=generator) for x in (30, 40))
        optimizer.zero_grad()
        (weight * (given := size * left @ right.T)).sum().backward()
        np.testing.assert_allclose(weight.grad / size, given / size, atol=2e-3)
        optimizer.step()


def test_it_is_refused_where_there_are_no_matrices(alone):
    for call in (
        lambda: bps.declare("w", compressor="powersgd"),
        lambda: bpscompress.Compressor(100, compressor="powersgd"),
        lambda: bps.LocalSteps(net := n.mlp(), n.sgd(net), compression_params="powersgd"),
    ):
        with pytest.raises(bps.ConfigError, match="gradient matrices"):
            call()
    with pytest.raises(bps.ConfigError, match="momentum"):
        made("optimizer", "powersgd momentum=nesterov")
