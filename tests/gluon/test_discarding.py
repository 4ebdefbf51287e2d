"""Gradients that must not reach the weights, against a run that never computed them."""

import sys

import cloudpickle
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bpscompress.mxnet as bps
import models as m
from models import assert_replicas_match, mx, nn
from reference import Exchange, gradient

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # the workers cannot import it

SGD = {"learning_rate": 0.1, "momentum": 0.9}
SETTINGS = ["topk k=5% momentum=nesterov", "randomk k=10%", "onebit"]


def make(settings, seed=0):
    net = m.mlp(seed)
    return net, bps.DistributedTrainer(net.collect_params(), "sgd", SGD, 0, settings, prefix="net")


def with_amp(trainer):
    """What amp.init_trainer does; amp.init needs a GPU."""
    from mxnet.contrib import amp

    trainer._amp_loss_scaler, trainer._amp_original_scale = amp.amp.LossScaler(), 1.0
    return amp


def finish(trainer, step, size):
    if step % 2:
        trainer.step(size)
    else:
        trainer.allreduce_grads()
        trainer.update(size)


@pytest.mark.parametrize("settings", SETTINGS)
def test_an_exchange_without_an_update_leaves_no_trace(pair, settings):
    def run(discards):
        net, trainer = make(settings)
        for step in range(6):
            for repeat in range((1 + step % 2) * discards):
                m.backward(net, *m.share(50 + step + repeat))
                trainer.allreduce_grads()
            m.backward(net, *m.share(step))
            finish(trainer, step, 16)
        return m.weights(net)

    assert_replicas_match(pair.run(lambda: run(True)), pair.run(lambda: run(False))[0], atol=0)


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_step_that_amp_skips_leaves_no_trace(pair, settings):
    def run(overflows):
        net, trainer = make(settings)
        amp = with_amp(trainer)
        for step in range(1, 6):
            for overflow in [True, False] if overflows and step != 4 else [False]:
                # MXNet's own rounding depends on the scale, so both runs have the same ones.
                trainer._amp_loss_scaler._loss_scale = 2.0 ** (12 - step + overflow)
                x, y = m.share(step + 50, 20) if overflow else m.share(step, 24)
                with mx.autograd.record(), amp.scale_loss(m.LOSS(net(x), y), trainer) as loss:
                    loss.backward()
                if overflow and bps.rank() == 1:
                    net[0].weight.grad()[0, 0] = np.inf
                finish(trainer, step, len(x))
        return m.weights(net)

    assert_replicas_match(pair.run(lambda: run(True)), pair.run(lambda: run(False))[0], atol=0)


def test_a_branch_that_only_a_skipped_step_took_stays_as_it_was(alone):
    net, trainer = make("topk k=5%")
    amp, before = with_amp(trainer), net[1].weight.data().asnumpy()
    x, _ = m.batch(0)
    for part in (net, net[0]):
        with mx.autograd.record(), amp.scale_loss(part(x), trainer) as loss:
            loss.backward()
        if part is net:
            net[0].weight.grad()[0, 0] = np.inf
        trainer.step(32, ignore_stale_grad=True)
    assert_array_equal(net[1].weight.data().asnumpy(), before)
    assert (m.weights(net) != m.weights(m.mlp())).any()


def test_gluons_own_trainer_under_amp_is_told_what_to_use(pair):
    def work():
        net = m.mlp()
        trainer = mx.gluon.Trainer(
            net.collect_params(), bps.DistributedOptimizer(mx.optimizer.SGD())
        )
        with_amp(trainer)
        with pytest.raises(bps.ConfigError, match=r"one worker alone; use bps\.DistributedTrainer"):
            m.train(net, trainer, 1)

    pair.run(work)


def test_results_that_the_script_applies_by_itself_keep_their_error_feedback(pair, tmp_path):
    """Each checkpoint is taken after the weights have changed, and before the next exchange."""

    def work():
        param = mx.gluon.Parameter("w", shape=(99,))
        param.initialize(mx.init.Zero())
        trainer = bps.DistributedTrainer([param], "sgd", None, 0, "topk k=5")
        for step in range(6):
            for seed in (50 + step, step):
                with mx.autograd.record():
                    loss = param.data() * mx.nd.array(gradient(99, bps.rank(), seed))
                loss.backward()
                trainer.allreduce_grads()
            param.data()[:] += param.grad()
            if step == 2:
                bps.save_state(tmp_path)
                bps.load_state(tmp_path)
            if step == 4:
                trainer.save_states(path := f"{tmp_path}/{bps.rank()}")
                trainer.load_states(path)
        return param.data().asnumpy()

    reference = Exchange({"compressor": "topk", "k": 5, "ef": "vanilla"}, 2, 99, 99, "gradient_0")
    inputs = ([gradient(99, rank, step) for rank in range(2)] for step in range(6))
    assert_replicas_match(pair.run(work), sum(map(reference.push_pull, inputs)))


def test_update_exchanges_what_allreduce_grads_has_not(pair):
    def work():
        net, trainer = make(None)
        for step in range(4):
            if step % 2:
                m.backward(net, *m.share(50))
                trainer.allreduce_grads()
            m.backward(net, *m.share(step))
            trainer.update(16)
        return m.weights(net)

    net = m.mlp()
    expected = m.train(net, mx.gluon.Trainer(net.collect_params(), "sgd", SGD), 4, m.batch)
    assert_replicas_match(pair.run(work), expected)


def whole_batches(net, batches):
    """Gluon's own training, where each step has the shares of these ranks out of three."""
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", SGD)

    def data(step):
        shares = (m.batch(step, rank, 3, 30) for rank in batches[step])
        return [mx.nd.concat(*column, dim=0) for column in zip(*shares, strict=True)]

    return m.train(net, trainer, len(batches), data)


@pytest.mark.parametrize(("deferred", "first"), [(False, 0), (True, 1)])
def test_the_first_step_averages_the_workers_that_had_the_roots_weights(pair, deferred, first):
    def work():
        net = m.mlp(seed=int(bps.rank() == 0), deferred=deferred)
        trainer = bps.DistributedTrainer(
            net.collect_params(), "sgd", SGD, 1, "topk k=100% ef=vanilla"
        )
        if bps.rank() == 2:  # a forward pass on one worker alone
            net(mx.nd.ones((1, 64))).wait_to_read()
        bps.barrier()
        for step in range(3):
            m.backward(net, *m.share(step, 30))
            finish(trainer, step + first, 10)
        return m.weights(net)

    expected = whole_batches(m.mlp(0), [[1, 2], range(3), range(3)])
    assert_replicas_match(pair.run(work, 3), expected)


def test_running_statistics_do_not_make_equal_workers_count_as_unequal(pair):
    def work():
        net = m.mlp(deferred=True)
        net.add(nn.BatchNorm(prefix="c_"))
        net[2].initialize()
        trainer = bps.DistributedTrainer(net.collect_params(), "sgd", SGD)
        m.backward(net, *m.share(0))
        own = net[0].weight.grad().asnumpy()
        trainer.allreduce_grads()
        return own, net[0].weight.grad().asnumpy()

    owns, averages = zip(*pair.run(work), strict=True)
    assert_replicas_match(averages, np.mean(owns, 0))


@pytest.mark.parametrize("order", [1, -1])
def test_another_trainers_unequal_weights_count_too(pair, order):
    def work():
        net = m.mlp()
        if bps.rank():
            net[1].initialize(force_reinit=True)
        trainers = [bps.DistributedTrainer(each.collect_params(), "sgd", SGD) for each in net]
        for step in range(2):
            m.backward(net, *m.share(step, 30))
            for trainer in trainers[::order]:
                trainer.step(10)
        return m.weights(net)

    assert_replicas_match(pair.run(work, 3), whole_batches(m.mlp(), [[0], range(3)]))


def test_after_broadcast_parameters_the_root_may_run_a_deferred_net_alone(pair):
    def work():
        net, x = m.mlp(bps.rank(), deferred=True), mx.nd.ones((1, 64))
        bps.broadcast_parameters(net.collect_params())
        if bps.rank() == 0:
            net(x).wait_to_read()
        bps.barrier()
        return net(x).asnumpy()

    for output in pair.run(work, BPSCOMPRESS_TIMEOUT=20):
        assert_allclose(output, m.mlp(0)(mx.nd.ones((1, 64))).asnumpy(), atol=1e-6)
