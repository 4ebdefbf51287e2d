"""Horovod's names in Keras and TensorFlow."""

import numpy as np
import pytest
from numpy.testing import assert_allclose


def test_keras_has_the_other_reductions_and_trains_within_a_process_set(workers):
    def work(k):
        import keras

        hvd, rank = k.bps, k.bps.rank()
        ends, x = hvd.add_process_set([0, 2]), np.float32([1, 2, 3, 4]) * 10**rank
        as_list = lambda tensor: keras.ops.convert_to_numpy(tensor).tolist()  # noqa: E731
        assert as_list(hvd.allreduce(x, op=hvd.Min)) == [1, 2, 3, 4]
        assert as_list(hvd.allreduce(np.int32([7]), prescale_factor=0.5)) == [3]
        assert as_list(hvd.reducescatter(x, op=hvd.Sum)) == [[111, 222], [333], [444]][rank]
        with pytest.raises(hvd.MismatchError):
            hvd.broadcast(x, rank)
        weight = keras.Variable(np.full(4, rank, "f4"))
        if ends.included():
            hvd.broadcast_variables([weight], 2, ends)
            assert as_list(hvd.allgather(x[:1], process_set=ends)) == [1, 100]
        plain = keras.optimizers.SGD(1.0)
        optimizer = hvd.DistributedOptimizer(
            plain, process_set=ends, compression_params="topk k=100%"
        )
        optimizer.apply([keras.ops.convert_to_tensor(x)], [weight])
        return as_list(weight)[0]

    assert workers.run(work, 3) == [2 - 50.5, 1 - 10, 2 - 50.5]


@pytest.mark.parametrize("in_graph", [False, True])
def test_tensorflows_calls_and_their_gradients(on_tensorflow, in_graph):
    def work(_):
        import tensorflow as tf

        import bpscompress.tensorflow as hvd

        rank, second = hvd.rank(), hvd.add_process_set([1])

        def step(x):
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(x)
                rows, counts = hvd.alltoall(x, [[1, 2], [3, 0]][rank])
                results = [
                    rows,
                    hvd.reducescatter(x, op=hvd.Sum),
                    hvd.grouped_allreduce([x], op=hvd.Max)[0],
                ]
                losses = [tf.reduce_sum(each) * (1 + rank) for each in results]
            numbers = hvd.rank_op(), hvd.size_op(), hvd.process_set_included_op(1), counts
            return results, [tape.gradient(each, x) for each in losses], numbers

        x = tf.constant([[1.0, 5, 3], [4.0, 2, 6]][rank])
        found = (tf.function(step) if in_graph else step)(x)
        weight = tf.Variable(1.0)
        with tf.GradientTape() as tape:
            loss = weight * (3 + rank)
        tape = hvd.DistributedGradientTape(tape, process_set=second)
        assert tape.gradient(loss, weight) == 3 + rank
        if rank:
            assert hvd.allreduce(4.0) == 2
        assert hvd.join() == 1
        return tf.nest.map_structure(lambda each: each.numpy().tolist(), found)

    first, second = on_tensorflow.run(work)
    assert (first[0], second[0]) == ([[1, 4, 2, 6], [5, 7], [4, 5, 6]], [[5, 3], [9], [4, 5, 6]])
    assert_allclose(first[1], [[1, 2, 2], [2, 2, 4], [0, 3, 0]])
    assert_allclose(second[1], [[1, 1, 1], [2, 2, 4], [3, 0, 3]])
    assert (first[2], second[2]) == ((0, 2, 0, [1, 3]), (1, 2, 1, [2, 0]))
