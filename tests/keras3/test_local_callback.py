"""Local steps under `model.fit`, against two replicas that Keras trains in one process."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sites import assert_a_newcomer_gets_adams_state

pytestmark = pytest.mark.xdist_group("keras")


def adam(k):
    return k.keras.optimizers.AdamW(0.01, epsilon=1e-3)


def test_local_sgd_equals_replicas_that_are_averaged(workers):
    def work(k):
        plain = {"outer_lr": 1, "delay": 0, "fragments": 1}
        callback = k.bps.callbacks.LocalStepsCallback(2, "none", **plain)
        ours = k.fit(k.mlp(k.bps.rank()), adam(k), k.share(4), callbacks=[callback])
        if k.bps.rank():
            return ours, None
        replicas = [k.mlp(), k.mlp()]
        for model in replicas:
            model.compile(adam(k), k.LOSS, run_eagerly=True)
        for half in (slice(0, 16), slice(16, 32)):
            for rank, model in enumerate(replicas):
                k.fit(model, None, [x[half] for x in k.batches(4, 2, slice(rank, None, 2))])
            pairs = zip(*(model.get_weights() for model in replicas), strict=True)
            mean = [(a + b) / 2 for a, b in pairs]
            for model in replicas:
                model.set_weights(mean)
        return ours, k.weights(replicas[0])

    (ours, expected), (others, _) = workers.run(work)
    assert_array_equal(ours, others)
    assert_allclose(ours, expected, atol=3e-6)


@pytest.mark.slow("keras")
def test_with_no_settings_validation_sees_the_agreed_weights_and_uneven_epochs_end(workers):
    def work(k):
        layers = k.keras.layers
        k.keras.utils.set_random_seed(k.bps.rank())
        frozen = layers.Dense(64, trainable=False)
        model = k.keras.Sequential(
            [
                frozen,
                layers.BatchNormalization(momentum=0.8),
                layers.Dense(64, "relu"),
                layers.Dense(10),
            ]
        )
        model.compile(adam(k), k.LOSS, metrics=["accuracy"])
        held_out = [column[1400:] for column in k.digits()]
        history = model.fit(
            *k.share(60),
            batch_size=8,
            epochs=3 + k.bps.rank(),
            validation_data=held_out,
            validation_batch_size=400,
            callbacks=[k.bps.callbacks.LocalStepsCallback()],
            verbose=0,
        ).history
        return k.weights(model), history["val_loss"][:3], model.evaluate(*held_out, verbose=0)[1]

    (weights, losses, accuracy), (others, other_losses, _) = workers.run(work)
    assert_array_equal(weights, others)
    assert np.isfinite(losses).all()
    assert losses == other_losses
    assert accuracy > 0.75


def test_a_distributed_optimizer_or_an_unknown_setting_is_refused(on_torch):
    def work(k):
        with pytest.raises(k.bps.ConfigError, match="outer_lr"):
            k.bps.callbacks.LocalStepsCallback(outer_rl=1)
        callbacks = [k.bps.callbacks.LocalStepsCallback()]
        with pytest.raises(k.bps.ConfigError, match="plain optimizer"):
            k.fit(k.mlp(), k.bps.DistributedOptimizer(adam(k)), k.share(1), callbacks=callbacks)

    on_torch.alone(work)


def test_it_resumes_in_mid_round_with_the_same_bits(on_torch, tmp_path):
    def work(k, loads):
        class Saving(k.keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs):
                if batch == 3 and not loads:
                    if k.bps.rank() == 0:
                        self.model.save_weights(tmp_path / "model.weights.h5")
                    k.bps.save_state(tmp_path)

        (model := k.mlp()).compile(adam(k), k.LOSS)
        if loads:
            model.optimizer.build(model.trainable_variables)
            model.load_weights(tmp_path / "model.weights.h5")
            k.bps.load_state(tmp_path)
        data = [column[4 * 8 * loads :] for column in k.share(9)]
        return k.fit(model, None, data, callbacks=[k.bps.callbacks.LocalStepsCallback(3), Saving()])

    assert_array_equal(*(on_torch.run(lambda k, x=x: work(k, x)) for x in (False, True)))


def test_a_codec_that_ruins_adam_is_refused_with_what_to_write(on_torch):
    def work(k):
        text = "AdamW.*topk.*LocalStepsCallback.*exchange=gradients"
        with pytest.raises(k.bps.ConfigError, match=text):
            k.bps.DistributedOptimizer(adam(k), compression_params="topk")
        optimizer = k.bps.DistributedOptimizer(
            adam(k), compression_params="onebit exchange=gradients"
        )
        return k.fit(k.mlp(), optimizer, k.share(2)), k.weights(k.mlp())

    trained, initial = on_torch.alone(work)
    assert (trained != initial).any()


def test_powersgd_learns_from_fewer_bytes(workers):
    def work(k):
        optimizer = k.bps.DistributedOptimizer(adam(k), compression_params="powersgd rank=2")
        weights = k.fit(model := k.mlp(hidden=128), optimizer, k.share(60))
        x, y = (column[1400:] for column in k.digits())
        return weights, np.mean(k.array(model(x)).argmax(1) == y), k.bps.stats().ratio

    (weights, accuracy, ratio), (others, *_) = workers.run(work)
    assert_array_equal(weights, others)
    assert accuracy > 0.75
    assert ratio > 8


@pytest.mark.slow("keras")
def test_a_newcomer_gets_the_moments_and_the_count_of_updates(site, on_tensorflow):
    script = """
import os, time, keras, numpy as np, bpscompress.keras as bps
model = keras.Sequential([keras.Input([5]), keras.layers.Dense(1, use_bias=False)])
model.compile(keras.optimizers.Adam(), lambda _, y: y)

def report(batch, logs):
    time.sleep(0.02)
    count, *_, moment = (each.value.numpy() for each in model.optimizer.variables)
    print("updates", count, "moment", moment.min())
    model.stop_training = os.path.exists("stop")

reporter = keras.callbacks.LambdaCallback(on_train_batch_end=report)
callbacks = [bps.callbacks.LocalStepsCallback(), reporter]
model.fit(x := np.ones((9999, 5)), x[:, :1], 1, verbose=0, callbacks=callbacks)
"""
    assert_a_newcomer_gets_adams_state(site, script, KERAS_BACKEND=on_tensorflow.backend)
