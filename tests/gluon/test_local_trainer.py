"""The trainer with local steps, against two replicas that Gluon trains in one process."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bpscompress.mxnet as bps
import models as m
from models import mx
from sites import assert_a_newcomer_gets_adams_state

ADAM = "adam", {"learning_rate": 0.01, "epsilon": 1e-3}


def train(net, trainer, steps, data=m.share):
    for step in steps:
        x, y = data(step)
        with mx.autograd.record():
            loss = m.LOSS(net(x), y)
        loss.backward()
        trainer.step(len(y))


def values(net):
    return np.concatenate([p.data().asnumpy().ravel() for p in net.collect_params().values()])


def test_local_sgd_equals_replicas_that_are_averaged(pair):
    def work():
        net, plain = m.mlp(1 + bps.rank()), {"outer_lr": 1, "delay": 0, "fragments": 1}
        trainer = bps.DistributedTrainer(
            net.collect_params(), *ADAM, compression_params="none", every=2, local_options=plain
        )
        for name, param in m.mlp().collect_params().items():  # as load_parameters would
            net.collect_params()[name].set_data(param.data())
        train(net, trainer, range(5))
        trainer.finish()
        return values(net)

    replicas = {(net := m.mlp()): mx.gluon.Trainer(net.collect_params(), *ADAM) for _ in range(2)}
    for steps in ([0, 1], [2, 3], [4]):
        for rank, replica in enumerate(replicas.items()):
            train(*replica, steps, lambda step, rank=rank: m.batch(step, rank, 2))
        for a, b in zip(*(net.collect_params().values() for net in replicas), strict=True):
            a.set_data((a.data() + b.data()) / 2)
            b.set_data(a.data())
    ours, others = pair.run(work)
    assert_array_equal(ours, others)
    assert_allclose(ours, values(net), atol=3e-6)


def test_with_the_defaults_it_learns_from_deferred_shapes_and_outlives_a_nan(pair):
    def work():
        net = m.mlp(bps.rank(), 128, deferred=True)
        trainer = bps.DistributedTrainer(net.collect_params(), *ADAM, every=1)
        train(net, trainer, range(10))
        if bps.rank():
            net[0].weight.data()[:] = np.nan
        train(net, trainer, range(10, 150))
        with trainer.agreed():
            agreed = values(net)
        trainer.finish()
        x, y = (column[1400:] for column in m.digits())
        return agreed, values(net), np.mean(net(mx.nd.array(x)).asnumpy().argmax(1) == y)

    ours, others = pair.run(work)
    assert_array_equal(ours[:2], others[:2])
    assert ours[2] > 0.8


def test_an_option_for_gradients_is_refused(alone):
    with pytest.raises(bps.ConfigError, match="gradient_predivide_factor"):
        bps.DistributedTrainer(
            m.mlp().collect_params(), "sgd", gradient_predivide_factor=2, every=1
        )


def test_it_resumes_in_mid_round_with_the_same_bits(pair, tmp_path):
    def work(loads):
        net, file = m.mlp(), str(tmp_path / "states")
        trainer = bps.DistributedTrainer(net.collect_params(), *ADAM, every=3)
        if loads:
            trainer.load_states(file)
            bps.load_state(tmp_path)
        else:
            train(net, trainer, range(4))
            if bps.rank() == 0:
                trainer.save_states(file)
            bps.save_state(tmp_path)
        train(net, trainer, range(4, 9))
        trainer.finish()
        assert {param.lr_mult for param in net.collect_params().values()} == {1}
        return values(net)

    assert_array_equal(pair.run(lambda: work(False)), pair.run(lambda: work(True)))


def test_a_codec_that_ruins_adam_is_refused_unless_it_is_spelt_as_in_byteps(alone):
    def made(params):
        return bps.DistributedTrainer(m.mlp().collect_params(), *ADAM, compression_params=params)

    with pytest.raises(bps.ConfigError, match=r"Adam.*onebit.*every=1.*exchange=gradients"):
        made("onebit")
    with pytest.raises(bps.ConfigError, match="every=1"):
        bps.DistributedOptimizer(mx.optimizer.RMSProp(), compression_params="topk")
    with pytest.warns(UserWarning, match="Adam trains far worse on topk"):
        made({"compressor": "topk", "k": 0.01, "ef": "vanilla"})
    made("onebit exchange=gradients")


@pytest.mark.slow("gluon")
def test_a_newcomer_gets_the_moments_and_the_count_of_updates(site):
    script = """
import os, time, bpscompress.mxnet as bps, mxnet as mx
bps.init()
(weight := mx.gluon.Parameter("w", shape=(5,))).initialize()
trainer = bps.DistributedTrainer([weight], "adam", every=1)
while not os.path.exists("stop"):
    time.sleep(0.02)
    with mx.autograd.record():
        loss = weight.data().sum()
    loss.backward()
    trainer.step(1)
    moment = trainer._updaters[0].states[0][1].min().asscalar()
    print("updates", trainer.optimizer.num_update, "moment", moment)
trainer.finish()
"""
    assert_a_newcomer_gets_adams_state(site, script)
