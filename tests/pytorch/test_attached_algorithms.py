"""Algorithms that an optimizer's step hooks drive, against plain PyTorch in one process."""

import gc
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import bpscompress.torch as bps
import nets as n
from bpscompress.algorithms import GradientAveraging, LocalSteps, Recipe
from bpscompress.torch._algorithms import attach
from nets import LOSSLESS, assert_replicas_match

pytestmark = pytest.mark.xdist_group("torch")
NESTEROV = {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}
LOCAL_SGD = partial(
    LocalSteps, recipe=Recipe(every=3, outer_lr=1, delay=0, fragments=1, residual_decay=1)
)
ALGORITHMS = {"gradients": GradientAveraging, "weights": LOCAL_SGD}


def adamw(net):
    return torch.optim.AdamW(net.parameters(), 0.01, eps=1e-3)


@pytest.mark.parametrize(
    ("params", "closure"), [(None, False), (LOSSLESS, False), (LOSSLESS, True)]
)
def test_gradient_averaging_equals_one_process_with_the_whole_batch(two, params, closure):
    def work():
        attach(GradientAveraging, net := n.mlp(), optimizer := n.sgd(net, **NESTEROV), params)
        gc.collect()  # the optimizer alone keeps the algorithm
        for step in range(8):

            def evaluate(step=step):
                optimizer.zero_grad()
                for x, y in zip(*(column.chunk(2) for column in n.share(step)), strict=True):
                    (n.loss_of(net, x, y) / 2).backward()

            optimizer.step(evaluate if closure else evaluate())
        return n.weights(net)

    assert_replicas_match(
        two.run(work), n.train(net := n.mlp(), n.sgd(net, **NESTEROV), 8, n.batch)
    )


def test_weight_averaging_with_adamw_equals_replicas_that_are_averaged(two):
    def work():
        attach(LOCAL_SGD, net := n.mlp(), optimizer := adamw(net))
        return n.train(net, optimizer, 10)

    replicas = [(net := n.mlp(), adamw(net)) for _ in range(2)]
    for step in range(10):
        for rank, replica in enumerate(replicas):
            n.train(*replica, [step], partial(n.batch, rank=rank, workers=2))
        if step % 3 == 2:
            for pair in zip(*(net.parameters() for net, _ in replicas), strict=True):
                mean = torch.stack(pair).detach().mean(0)
                for param in pair:
                    param.detach().copy_(mean)
    np.testing.assert_allclose(two.run(work), [n.weights(net) for net, _ in replicas], atol=2e-6)


@n.cases(
    kind=ALGORITHMS,
    means=["torch.save", "distributed checkpoint"],
    quick=[("weights", "distributed checkpoint"), ("gradients", "torch.save")],
)
def test_a_run_that_resumes_has_the_same_bits(two, tmp_path, kind, means):
    """The distributed checkpoint keeps one replica's weights, so it saves where they agree."""
    stop = 4 if means == "torch.save" else 3

    def run(loads):
        optimizer, file = n.sgd(net := n.mlp()), tmp_path / str(bps.rank())
        if loads and means == "torch.save":
            for each, state in zip((net, optimizer), torch.load(file), strict=True):
                each.load_state_dict(state)
        attach(ALGORITHMS[kind], net, optimizer, "topk k=10%")
        n.train(net, optimizer, 0 if loads else stop)
        optimizer.zero_grad()
        if means != "torch.save":
            state = dict(zip("mo", get_state_dict(net, optimizer), strict=True))
            (dcp.load if loads else dcp.save)(state, checkpoint_id=tmp_path)
            if loads:
                set_state_dict(
                    net, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
                )
        elif not loads:
            torch.save((net.state_dict(), optimizer.state_dict()), file)
        return n.train(net, optimizer, range(stop, 9))

    def unbroken():
        attach(ALGORITHMS[kind], net := n.mlp(), optimizer := n.sgd(net), "topk k=10%")
        return n.train(net, optimizer, 9)

    replicas = two.run(lambda: run(False)) + two.run(lambda: run(True))
    assert_replicas_match(replicas, two.run(unbroken)[0], 0)


def test_a_detached_optimizer_is_a_plain_one(alone):
    attachment = attach(GradientAveraging, net := n.mlp(), optimizer := n.sgd(net), "onebit")
    n.train(net, optimizer, 2)
    attachment.detach()
    attachment.detach()
    (twin := n.mlp()).load_state_dict(net.state_dict())
    np.testing.assert_array_equal(n.train(net, optimizer, 2), n.train(twin, n.sgd(twin), 2))
    assert optimizer.state_dict() == n.sgd(twin).state_dict()


def test_what_cannot_be_driven_is_refused(alone):
    net, other = n.mlp(), n.mlp()
    attach(GradientAveraging, net, taken := n.sgd(net[0]))
    for arguments, text in [
        ((net, net), "Optimizer"),
        ((net.parameters(), n.sgd(net)), "Module"),
        ((net[0], n.sgd(net)), "lacks 2"),
        ((net, taken), "detach"),
        ((other, n.wrapped(other)), "already exchanges"),
    ]:
        with pytest.raises(bps.ConfigError, match=text):
            attach(GradientAveraging, *arguments)
    taken.add_param_group({"params": net[2].parameters()})
    with pytest.raises(bps.ConfigError, match="parameters have changed"):
        n.train(net, taken, 1)
