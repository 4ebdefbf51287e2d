"""The default recipe of local steps lowers the optimizer's rate, and makes up for it outside."""

import math

import numpy as np
import pytest
import torch

import bpscompress.torch as bps
import nets as n
from bpscompress.algorithms import Recipe, UpdateRule

pytestmark = pytest.mark.xdist_group("torch")


def test_it_equals_a_plain_version_and_the_script_sees_its_own_rate(two):
    def make(lr):
        optimizer = torch.optim.AdamW((net := n.mlp()).parameters(), lr, eps=1e-3)
        return net, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def work():
        net, optimizer, scheduler = make(0.01)
        optimizer.register_step_post_hook(lambda *_: scheduler.step())
        with bps.LocalSteps(net, optimizer, 3, "none", delay=0):
            n.train(net, optimizer, 12)
            with pytest.raises(ZeroDivisionError):
                optimizer.step(lambda: 1 / 0)
        return n.weights(net), optimizer.param_groups[0]["lr"]

    inner, momentum = 3**-0.3, math.exp(-3 / 200)
    replicas, agreed, average = [make(0.01 * inner) for _ in range(2)], n.weights(n.mlp()), 0
    for first in range(0, 12, 3):
        for rank, (net, optimizer, scheduler) in enumerate(replicas):
            torch.nn.utils.vector_to_parameters(torch.tensor(agreed), net.parameters())
            steps = range(first, first + 3)
            n.train(net, optimizer, steps, lambda i, r=rank: n.batch(i, r, 2), scheduler.step)
        change = np.mean([n.weights(net) for net, *_ in replicas], 0) - agreed
        average = momentum * average + (1 - momentum) * change
        agreed = agreed + inner**-0.5 * change + 1.5 / inner * average
    weights, rates = zip(*two.run(work), strict=True)
    n.assert_replicas_match(weights, agreed)
    assert rates == pytest.approx([0.01 * 0.9**12] * 2)


@pytest.mark.parametrize("every", [1, 5, 30, 100, 10_000])
def test_the_outer_optimizer_converges_even_if_each_round_goes_all_the_way(every):
    recipe, rule = Recipe(every), UpdateRule("Adam")
    outer = recipe.outer(every, 4, rule, recipe.inner_rate(every, 4, rule))
    error, velocity = 1.0, 0.0
    for _ in range(2000):
        velocity = outer.momentum * velocity - error
        error += outer.lr * (outer.share * velocity - error)
    assert abs(error) < 1e-4


def test_float64_weights_train_as_float32_ones_do(two):
    def trained(dtype):
        optimizer = torch.optim.AdamW((net := n.mlp().to(dtype)).parameters(), 0.01)
        net.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
        with bps.LocalSteps(net, optimizer):
            return n.train(net, optimizer, 3)

    np.testing.assert_allclose(
        *two.run(lambda: [*map(trained, (torch.float64, torch.float32))])[0], atol=1e-5
    )
