"""Small Gluon models and real data for the MXNet tests."""

import numpy as np

import bpscompress.mxnet as bps

# isort: split
import mxnet as mx
from mxnet.gluon import nn

from digits import digits as as_arrays

LOSS = mx.gluon.loss.SoftmaxCrossEntropyLoss()
LOSSLESS = {"compressor": "topk", "k": "100%", "ef": "vanilla", "momentum": "nesterov"}
ONEBIT = {"compressor": "onebit", "scaling": True, "ef": "vanilla"}
TOPK = {"compressor": "topk", "k": 0.01, "ef": "vanilla"}
COMPRESS_ALL = {"BYTEPS_MIN_COMPRESS_BYTES": 0}


def digits():
    x, y = as_arrays()
    return x, y.astype("f4")


def batch(step, rank=0, workers=1, size=32):
    """A worker's share of a step's batch, from the first 1,400 digits."""
    rows = np.random.default_rng(step).choice(1400, size, replace=False)[rank::workers]
    return tuple(mx.nd.array(column[rows]) for column in digits())


def share(step, size=32):
    return batch(step, bps.rank(), bps.size(), size)


def mlp(seed=0, hidden=24, deferred=False, prefix="", ctx=None):
    net = nn.HybridSequential(prefix=prefix)
    with net.name_scope():
        net.add(nn.Dense(hidden, "relu", in_units=0 if deferred else 64, prefix="a_"))
        net.add(nn.Dense(10, in_units=0 if deferred else hidden, prefix="b_"))
    mx.random.seed(seed)
    net.initialize(mx.init.Xavier(), ctx=ctx)
    return net


def convnet(seed):
    """MKL-DNN computes in blocked layouts, and hands the offset's gradient over in one."""

    class Net(nn.HybridBlock):
        def __init__(self):
            super().__init__(prefix="")
            self.first = nn.Conv2D(20, 3, padding=1, prefix="a_")
            self.second = nn.Conv2D(20, 3, padding=1, prefix="b_")
            self.tied = nn.Conv2D(20, 3, padding=1, params=self.second.params)
            self.out = nn.Dense(10, prefix="c_")
            self.offset = self.params.get("offset", shape=(1, 20, 8, 8))

        def hybrid_forward(self, F, x, offset):
            x = F.broadcast_add(self.first(x.reshape((-1, 1, 8, 8))), self.second(offset))
            return self.out(F.tanh(self.tied(F.tanh(x))))

    net = Net()
    mx.random.seed(seed)
    net.initialize(mx.init.Xavier())
    net.hybridize()
    return net


def backward(net, x, y):
    with mx.autograd.record():
        loss = LOSS(net(x), y)
    loss.backward()


def train(net, trainer, steps, data=share, **options):
    for step in range(steps) if isinstance(steps, int) else steps:
        x, y = data(step)
        backward(net, x, y)
        trainer.step(len(x), **options)
    return weights(net)


def weights(net):
    params = sorted(net.collect_params().items())
    return np.concatenate([p.list_data()[0].asnumpy().ravel() for _, p in params])


def accuracy(net):
    x, y = (column[1400:] for column in digits())
    return float(np.mean(net(mx.nd.array(x)).argmax(1).asnumpy() == y))


def assert_replicas_match(replicas, expected, atol=2e-6):
    assert len({replica.tobytes() for replica in replicas}) == 1
    np.testing.assert_allclose(replicas[0], expected, atol=atol, equal_nan=False)
