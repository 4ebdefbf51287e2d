"""Resuming from `save_states` and the weights alone, against training that never stopped."""

import pickle
import sys
from contextlib import closing

import cloudpickle
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bpscompress.mxnet as bps
import models as m
from jobs import TESTS, wait_until
from models import LOSSLESS, assert_replicas_match, mx
from ranks import Ranks

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # the workers cannot import it

NAG = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01}


@pytest.fixture(scope="module")
def without_servers():
    with closing(Ranks(2, module="bpscompress.mxnet")) as ranks:
        yield ranks


def make(kind, settings):
    net = m.mlp()
    if kind == "trainer":
        return net, bps.DistributedTrainer(net.collect_params(), "sgd", NAG, 0, settings)
    wrapped = bps.DistributedOptimizer(mx.optimizer.SGD(**NAG), compression_params=settings)
    return net, mx.gluon.Trainer(net.collect_params(), wrapped)


def train(net, trainer, steps):
    for step in steps:
        m.backward(net, *m.share(step, 30))
        if step % 3 == 1:
            trainer.allreduce_grads()
        trainer.step(15)
    return m.weights(net)


def gluons_nag(steps):
    net = m.mlp()
    trainer = mx.gluon.Trainer(net.collect_params(), "nag", NAG)
    return m.train(net, trainer, steps, lambda step: m.batch(step, size=30))


def save_midway(folder, kind, settings):
    net, trainer = make(kind, settings)
    train(net, trainer, range(4))
    m.backward(net, *m.share(4, 30))
    trainer.allreduce_grads()
    trainer.step(15)
    trainer.save_states(f"{folder}/states{bps.rank()}")  # while that exchange is under way
    net.save_parameters(f"{folder}/net{bps.rank()}")
    return train(net, trainer, range(5, 8))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("trainer", "topk k=2% momentum=nesterov"),
        pytest.param("trainer", "randomk k=10%", marks=pytest.mark.slow("gluon")),
        pytest.param("trainer", None, marks=pytest.mark.slow("gluon")),
        ("optimizer", "onebit momentum=nesterov"),
    ],
)
def test_when_each_loads_its_own_the_run_has_the_same_bits(
    without_servers, tmp_path, kind, settings
):
    def resumed():
        net, trainer = make(kind, settings)
        results = []
        for _ in range(2):  # in a new job, and going back in a running one
            trainer.load_states(f"{tmp_path}/states{bps.rank()}")
            trainer.save_states(f"{tmp_path}/again{bps.rank()}")
            trainer.load_states(f"{tmp_path}/again{bps.rank()}")
            net.load_parameters(f"{tmp_path}/net0")
            results.append(train(net, trainer, range(5, 8)))
        return results

    expected = without_servers.run(lambda: save_midway(tmp_path, kind, settings))[0]
    assert_replicas_match(np.concatenate(without_servers.run(resumed)), expected, atol=0)


@pytest.mark.parametrize(
    ("kind", "loaders"), [("trainer", [0, 1]), ("trainer", [0]), ("optimizer", [0, 1])]
)
def test_rank_0s_states_give_every_worker_its_momentum(pair, tmp_path, kind, loaders):
    """The workers have the same batches, so rank 0's momentum is everyone's."""

    def first():
        net, trainer = make(kind, LOSSLESS)
        m.train(net, trainer, 3, lambda step: m.batch(step, size=30))
        if bps.rank() == 0:  # alone, while the other worker waits for the file
            net.save_parameters(f"{tmp_path}/net")
            trainer.save_states(f"{tmp_path}/states")
            (tmp_path / "saved").touch()
        wait_until((tmp_path / "saved").exists)

    def second():
        net, trainer = make(kind, LOSSLESS)
        net.load_parameters(f"{tmp_path}/net")
        if bps.rank() in loaders:
            trainer.load_states(f"{tmp_path}/states")
        return m.train(net, trainer, range(3, 6), lambda step: m.share(step, 30))

    pair.run(first)
    assert_replicas_match(pair.run(second), gluons_nag(6))


def test_a_plain_trainer_loads_the_file_and_a_plain_file_loads_here(alone, jobs):
    net, path = m.mlp(), str(jobs.cwd / "states")
    trainer = bps.DistributedTrainer(
        net.collect_params(), "adam", None, 0, "topk exchange=gradients"
    )
    m.train(net, trainer, 3)
    trainer.save_states(path)
    script = """
import sys, numpy; numpy.bool = bool
import mxnet as mx
param = mx.gluon.Parameter("w", shape=(1,)); param.initialize()
trainer = mx.gluon.Trainer([param], "sgd"); trainer.load_states("states")
trainer.save_states("plain")
print(type(trainer.optimizer).__name__, trainer.optimizer.num_update, "bpscompress" in sys.modules)
"""
    assert jobs.call([sys.executable, "-c", script]).stdout.split() == ["Adam", "3", "False"]
    m.train(net, trainer, 2)
    trainer.load_states(str(jobs.cwd / "plain"))
    assert trainer.optimizer.num_update == 3
    with mx.autograd.record():
        loss = net(m.batch(0)[0]) * 0
    loss.backward()
    trainer.allreduce_grads()
    assert not net[0].weight.grad().asnumpy().any()  # the later steps' residual has gone


def test_the_stored_states_of_a_trainer_load(alone):
    """After the first three steps under LOSSLESS."""
    net = m.mlp()
    gluons = mx.gluon.Trainer(net.collect_params(), "nag", NAG)
    m.train(net, gluons, 3, lambda step: m.batch(step, size=30))
    trainer = bps.DistributedTrainer(net.collect_params(), "sgd", NAG, 0, LOSSLESS)
    trainer.load_states(str(TESTS / "stored/trainer-states-v1"))
    resumed = m.train(net, trainer, [3, 4], lambda step: m.batch(step, size=30))
    assert_allclose(resumed, gluons_nag(5), atol=1e-6)


def test_damaged_states_and_another_models_are_refused_and_change_nothing(alone, tmp_path):
    net, trainer = make("trainer", LOSSLESS)
    m.train(net, trainer, 2, lambda step: m.batch(step, size=30))
    trainer.save_states(path := str(tmp_path / "states"))
    whole = (tmp_path / "states").read_bytes()
    assert pickle.loads(whole)[1].num_update == 2
    m.train(net, trainer, [2], lambda step: m.batch(step, size=30))
    other = bps.DistributedTrainer(m.mlp(hidden=25).collect_params(), "sgd", NAG, 0, LOSSLESS)
    with pytest.raises(bps.ConfigError, match=r"saved with [\d,]+ elements, and it has"):
        other.load_states(path)
    for length in (100, -1):
        (tmp_path / "states").write_bytes(whole[:length])
        with pytest.raises(bps.PayloadError, match="damaged"):
            trainer.load_states(path)
    resumed = m.train(net, trainer, [3], lambda step: m.batch(step, size=30))
    assert_allclose(resumed, gluons_nag(4), atol=1e-6)
