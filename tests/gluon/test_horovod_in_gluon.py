"""Horovod's names in MXNet."""

import pickle

import pytest

import bpscompress.mxnet as hvd
from bpscompress.mxnet._import import mx


def test_the_calls_on_arrays(pair):
    def work():
        rank = hvd.rank()
        x, same = mx.nd.array([[1, 5, 3], [4, 2, 6]][rank]), mx.nd.array([7], dtype="int32")
        rows, counts = hvd.alltoall(x, mx.nd.array([[1, 2], [3, 0]][rank], dtype="int32"))
        results = [
            *hvd.grouped_allreduce([x, same], op=hvd.Min),
            *hvd.grouped_allreduce_([same], False, prescale_factor=0.5),
            *hvd.grouped_allgather([x[:1]]),
            *hvd.grouped_reducescatter([x], hvd.Sum),
            rows,
            counts,
        ]
        with pytest.raises(hvd.MismatchError, match="the shape"):
            hvd.allreduce(mx.nd.ones(2 + rank)).asnumpy()
        return [each.asnumpy().tolist() for each in (*results, hvd.allreduce(x))]

    shared, mean = [[1, 2, 3], [7], [6], [1, 4]], [2.5, 3.5, 4.5]
    assert pair.run(work) == [
        [*shared, [5, 7], [1, 4, 2, 6], [1, 3], mean],
        [*shared, [9], [5, 3], [2, 0], mean],
    ]


@pytest.mark.parametrize("kind", ["trainer", "optimizer"])
def test_training_within_a_process_set(pair, kind):
    def work():
        ends, rank = hvd.add_process_set([0, 2]), hvd.rank()
        weight = mx.gluon.Parameter("w", shape=(4,), init="zeros")
        weight.initialize()
        sgd = mx.optimizer.SGD(learning_rate=1)
        options = {"process_set": ends, "compression_params": "topk k=100%"}
        if kind == "trainer":
            trainer = hvd.DistributedTrainer([weight], sgd, **options)
        else:
            saved = pickle.dumps(hvd.DistributedOptimizer(sgd, **options))
            trainer = mx.gluon.Trainer([weight], pickle.loads(saved), kvstore=None)
        with mx.autograd.record():
            loss = weight.data() * 10**rank
        loss.backward()
        trainer.step(1)
        return weight.data()[0].asscalar()

    assert pair.run(work, 3) == [-50.5, -10, -50.5]


@pytest.mark.parametrize(
    ("more", "options", "codec"),
    [
        ([2.0], {}, "values=float16"),
        ([], {"compression_params": "topk k=2"}, "topk k=2 values=float16"),
    ],
)
def test_the_trainer_takes_horovods_compression_in_its_place(alone, more, options, codec):
    weight = mx.gluon.Parameter("w", shape=(4,))
    weight.initialize()
    trainer = hvd.DistributedTrainer([weight], "sgd", None, hvd.Compression.fp16, *more, **options)
    with mx.autograd.record():
        loss = weight.data().sum()
    loss.backward()
    trainer.step(1)
    weight.data().wait_to_read()
    assert hvd.stats().tensors["gradient_0"].compression.removesuffix(" ef=vanilla") == codec
