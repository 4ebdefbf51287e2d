"""Strong codecs under Adam, which compress its updates in place of the gradients."""

import copy
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from numpy.testing import assert_array_equal
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import bpscompress.torch as bps
import nets as n
from nets import assert_replicas_match

pytestmark = pytest.mark.xdist_group("torch")
WAYS = [*n.WAYS, "hook alone", "optimizer in DDP"]
TOPK = "topk k=5%"


def adamw(params, **options):
    return torch.optim.AdamW(params, 0.01, eps=1e-3, **options)


def made(way, params=TOPK, net=None, make=adamw):
    net = net or n.mlp()
    if way == "hook alone":  # which has to find the optimizer
        return n.distributed("hook", net, None, params)[0], make(net.parameters())
    model, optimizer = n.distributed(way.split()[0], net, make(net.parameters()), params)
    return DistributedDataParallel(model) if way.endswith("DDP") else model, optimizer


def exchanges_updates():
    return any("/changes(" in name for name in bps.stats().tensors)


def largest(flat):
    """A twentieth of each tensor."""
    tensors = flat.split([param.numel() for param in n.mlp().parameters()])
    kept = ((x, x.abs().topk(max(len(x) // 20, 1)).indices) for x in tensors)
    return torch.cat([torch.zeros_like(x).index_copy(0, at, x[at]) for x, at in kept])


def plain_version(steps):
    """Two workers and a server, with each gradient at the agreed weights plus the residual."""
    workers = [(net := n.mlp(), adamw(net.parameters())) for _ in range(2)]
    agreed = torch.from_numpy(n.weights(net))
    residuals = torch.zeros(3, len(agreed))
    for step in range(steps):
        for rank, (net, optimizer) in enumerate(workers):
            nn.utils.vector_to_parameters(agreed + residuals[rank], net.parameters())
            optimizer.zero_grad()
            n.loss_of(net, *n.batch(step, rank, 2)).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            nn.utils.vector_to_parameters(agreed.clone(), net.parameters())
            optimizer.step()
            residuals[rank] += torch.from_numpy(n.weights(net)) - agreed
            residuals[rank] -= (sent := largest(residuals[rank]))
            residuals[2] += sent / 2
        residuals[2] -= (result := largest(residuals[2]))
        agreed += result
    return agreed.numpy()


@pytest.mark.parametrize("way", WAYS)
def test_it_equals_a_plain_version_and_no_gradient_is_sent(two, way):
    def work():
        (model, optimizer), before = made(way), bps.stats().sent_bytes
        for step in range(10):
            optimizer.zero_grad()
            n.loss_of(model, *n.share(step)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        return n.weights(model), bps.stats().sent_bytes - before

    replicas, sent = zip(*two.run(work), strict=True)
    assert_replicas_match(replicas, plain_version(10), 1e-5)
    assert max(sent) < 10 * replicas[0].nbytes / 6


@n.cases(codec=["topk k=1%", "randomk k=2%", "onebit", "chunked k=1%"], quick=[("topk k=1%",)])
def test_it_learns_better_than_from_the_gradients(two, codec):
    def work():
        losses = []
        for params in codec, f"{codec} exchange=gradients":
            model, optimizer = made("optimizer", params, make=partial(torch.optim.Adam, lr=0.03))
            n.train(model, optimizer, 200)
            with torch.no_grad():
                losses.append(n.loss_of(model, *(x[:1400] for x in n.digits())).item())
        return losses

    (updates, gradients), other = two.run(work)
    assert other == [updates, gradients]
    assert updates < 0.8 * gradients


def test_which_settings_and_optimizers_exchange_updates(alone, monkeypatch):
    class Mine(torch.optim.AdamW):
        pass

    def outcome(params, kind=torch.optim.Adam, **attributes):
        bps.shutdown()
        bps.init()
        vars((net := n.mlp())[0].weight).update(attributes)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            n.train(*made("optimizer", params, net, partial(kind, lr=0.01)), 1)
        is_warned = any("far worse" in str(each.message) for each in caught)
        return "updates" if exchanges_updates() else "warning" if is_warned else "gradients"

    for params in "onebit", {"compressor": "topk"}, "int4 exchange=updates":
        assert outcome(params) == "updates", params
    for params in None, "int4", "bf16", "powersgd", "topk k=100%", "sign Exchange=Gradient":
        assert outcome(params) == "gradients", params
    assert outcome("topk ef=none") == outcome({"byteps_compressor_type": "topk"}) == "warning"
    assert outcome(None, byteps_compressor_type="onebit") == "warning"
    assert outcome("exchange=gradients", byteps_compressor_type="onebit") == "gradients"
    assert outcome("topk", byteps_compressor_type="none") == "updates"
    for kind in Mine, torch.optim.RMSprop, torch.optim.Adagrad, torch.optim.NAdam:
        assert outcome("topk", kind) == "updates", kind
    assert outcome("topk", torch.optim.SGD) == outcome("topk", torch.optim.ASGD) == "gradients"
    assert outcome("topk exchange=updates", torch.optim.SGD) == "updates"
    for params in "topk exchange=weights", "onebit scaling=false exchange=updates":
        with pytest.raises(bps.ConfigError, match="exchange"):
            outcome(params)
    monkeypatch.setenv("BYTEPS_MIN_COMPRESS_BYTES", "65536")  # so that nothing is compressed
    assert outcome("topk") == "gradients"


@n.cases(way=n.WAYS, fused=[False, True], quick=[("optimizer", True), ("hook", False)])
def test_an_overflow_on_one_worker_and_a_discarded_pass_leave_no_trace(two, way, fused):
    def work():
        make, scaler = partial(adamw, fused=fused), torch.amp.GradScaler("cpu", 1024)
        model, optimizer = made(way, make=make)
        for step in range(6):
            if step == 2:
                scaler.scale(n.loss_of(model, *n.share(99))).backward()
            for overflows in (True, False) if step == 4 else (False,):
                optimizer.zero_grad()
                factor = torch.inf if overflows and bps.rank() else 1
                scaler.scale(n.loss_of(model, *n.share(step)) * factor).backward()
                scaler.step(optimizer)
                scaler.update()
        return n.weights(model), n.train(*made(way, make=make), 6), scaler.get_scale()

    for weights, expected, scale in two.run(work):
        assert_array_equal(weights, expected)
        assert scale == 512


def test_accumulated_passes_are_weighted_as_for_gradients(two):
    def work():
        options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
        net = n.mlp()
        optimizer = n.wrapped(net, adamw(net.parameters()), compression_params=TOPK, **options)
        for step in range(5):
            optimizer.zero_grad()
            for _ in range(2):
                n.loss_of(net, *n.share(step)).backward()
            optimizer.step()
        return n.weights(net), n.train(*made("optimizer"), 5)

    for weights, expected in two.run(work):
        assert_array_equal(weights, expected)


@n.cases(
    way=WAYS[:3],
    params=[TOPK, "randomk k=20"],
    quick=[("hook alone", TOPK), ("optimizer", "randomk k=20")],
)
def test_it_resumes_with_the_same_bits(two, tmp_path, way, params):
    def first():
        n.train(*(both := made(way, params)), 3)
        torch.save([each.state_dict() for each in both], tmp_path / str(bps.rank()))
        bps.save_state(tmp_path)
        return n.train(*both, range(3, 7))

    def resumed(order):
        both = made(way, params)
        for what in order:
            if what == "save_state":
                bps.load_state(tmp_path)
                continue
            saved = torch.load(tmp_path / str(bps.rank() if what == "own" else 0))
            for each, state in zip(both, saved, strict=True):
                each.load_state_dict(state)
        return n.train(*both, range(3, 7))

    expected = two.run(first)[0]
    for order in ["own"], ["rank 0's", "save_state"], ["save_state", "rank 0's"]:
        assert_replicas_match(two.run(partial(resumed, order)), expected, 0)
    assert_replicas_match(two.run(partial(resumed, ["rank 0's"])), expected, 0.1)


@pytest.mark.parametrize("way", n.WAYS)
def test_weights_that_are_loaded_stay_even_after_a_forward_pass_without_a_step(two, way):
    def work():
        model, optimizer = made(way)
        loaded = copy.deepcopy(model.state_dict())
        n.train(model, optimizer, 5)
        n.loss_of(model, *n.share(0))
        model.load_state_dict(loaded)
        n.loss_of(model, *n.share(0)).backward()
        return n.weights(model)

    assert_replicas_match(two.run(work), n.weights(n.mlp()), 0)


@pytest.mark.parametrize("when", ["between steps", "in the forward pass", "alone"])
def test_what_the_script_writes_takes_effect_and_leaves_the_replicas_equal(two, when):
    def work():
        model, optimizer = made("optimizer", "onebit", n.mlp(bps.rank()))

        def write(*_):
            model[0].weight.data.clamp_(-0.05, 0.05)

        if when == "in the forward pass":
            model[0].register_forward_pre_hook(write)
        is_writer = when == "between steps" or (when == "alone" and bps.rank())
        n.train(model, optimizer, 40, after=write if is_writer else lambda: None)
        n.train(model, optimizer, 1)
        return n.weights(model), model[0].weight.abs().mean().item(), n.accuracy(model)

    (first, size, accuracy), (second, *_) = two.run(work)
    assert_array_equal(first, second)
    assert size < 0.06  # and over 0.1 without the writes
    assert accuracy > 0.6


def test_a_frozen_layer_stays_as_it_is_and_a_run_that_unfroze_one_resumes(two):
    def work():
        model, optimizer = made("optimizer", "onebit", n.mlp().double())
        model[0].register_forward_pre_hook(lambda _, inputs: inputs[0].double())
        for steps, is_frozen in (range(2), True), (range(2, 4), False), (range(4, 6), True):
            model[0].requires_grad_(not is_frozen)
            before = n.weights(model[0])
            n.train(model, optimizer, steps)
            assert np.array_equal(n.weights(model[0]), before) == is_frozen
        model.requires_grad_(True)
        again = made("optimizer", "onebit", copy.deepcopy(model))
        again[1].load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return n.train(*again, 3), n.train(model, optimizer, 3)

    assert_replicas_match([*np.concatenate(found := two.run(work))], found[0][0], 0)


@pytest.mark.parametrize("way", n.WAYS)
def test_a_distributed_checkpoint_does_not_mix_the_workers_moments(two, tmp_path, way):
    def work(loads):
        model, optimizer = made(way)
        n.train(model, optimizer, 0 if loads else 3)
        optimizer.zero_grad()
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        (dcp.load if loads else dcp.save)(state, checkpoint_id=tmp_path)
        if loads:
            set_state_dict(
                model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
            )
        return n.train(model, optimizer, range(3, 6))

    expected = two.run(partial(work, False))[0]
    assert_replicas_match(two.run(partial(work, True)), expected, 0)


def test_small_updates_of_bfloat16_weights_add_up(two):
    """Each worker moves an element by a last digit now and then, and onebit sends less."""

    def work():
        (net := nn.Linear(1, 500, False).bfloat16()).weight.detach().fill_(1.5)
        optimizer = n.wrapped(net, torch.optim.Adam(net.parameters(), 1 / 128, (0.0, 0.0)),
                              compression_params="onebit")  # fmt: skip
        for step in range(200):
            optimizer.zero_grad()
            net(torch.ones(1).bfloat16())[(step + bps.rank()) % 10 :: 10].sum().backward()
            optimizer.step()
        return n.weights(net)

    replicas = two.run(work)
    assert_array_equal(*replicas)
    assert replicas[0].mean() == pytest.approx(1.5 - 20 / 128, abs=0.02)


def test_unused_and_unfrozen_layers_keep_the_replicas_equal(two):
    def work():
        (net := n.mlp())[0].requires_grad_(False)
        net.rare = rare = nn.Linear(10, 10)
        first, optimizer = n.weights(net[0]), made("optimizer", net=net)[1]
        for step in range(6):
            if step == 3:
                assert_array_equal(n.weights(net[0]), first)
                net[0].requires_grad_(True)
            optimizer.zero_grad()
            n.loss_of(net if bps.rank() else net[:3], *n.share(step)).backward()
            optimizer.step()
        return n.weights(net), (n.weights(net[0]) != first).any(), rare.weight.grad.any().item()

    (first, *seen), (second, *seen_too) = two.run(work)
    assert_array_equal(first, second)
    assert seen + seen_too == [True, False, True, True]


def test_an_update_that_is_not_finite_is_left_out(two):
    def work():
        model, optimizer = made("optimizer")
        n.train(model, optimizer, 3)
        if bps.rank():
            optimizer.state[model[0].weight]["exp_avg"].fill_(torch.nan)
        n.train(model, optimizer, range(3, 150))
        return n.weights(model), n.accuracy(model)

    (first, accuracy), (second, _) = two.run(work)
    assert_array_equal(first, second)
    assert accuracy > 0.8


def test_clipping_together_with_averaged_gradients_is_named(two):
    def run(settings, clips):
        net = n.mlp()
        optimizers = [
            n.wrapped(net[0], adamw(net[0].parameters()), compression_params=TOPK),
            n.wrapped(net[2], compression_params=settings),
        ]
        for step in range(3):
            net.zero_grad()
            n.loss_of(net, *n.share(step)).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.01 if clips else 1e9)
            for optimizer in optimizers:
                optimizer.step()
        return n.weights(net).tobytes()

    def work():
        found = run("int8", False), run("int8 exchange=updates", True)
        with pytest.raises(bps.ConfigError, match="add exchange=updates"):
            run("int8", True)
        return found

    first, second = two.run(work)
    assert first == second


def test_zero_and_join_are_refused_with_what_to_write(two):
    def sharded():
        make = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam)
        with pytest.raises(bps.ConfigError, match=r"ZeRO.*exchange=gradients"):
            n.train(*made("hook alone", make=make), 1)

    def uneven():
        model, optimizer = made("hook")
        with pytest.raises(bps.JobError, match=r"join.*LocalSteps"), model.join():
            n.train(model, optimizer, 2 + bps.rank())

    two.run(sharded)
    two.run(uneven)


def test_a_forward_pass_that_calls_no_module_is_warned_of(alone):
    weight = nn.Parameter(torch.zeros(100))
    optimizer = bps.DistributedOptimizer(adamw([weight]), compression_params=TOPK)

    def train():
        for _ in range(12):
            optimizer.zero_grad()
            (weight - 1).square().sum().backward()
            optimizer.step()

    with pytest.warns(UserWarning, match="calls no module"):
        train()
    assert weight.sum() > 1
