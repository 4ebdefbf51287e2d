"""Small Keras models and real data, for the workers."""

import warnings
from contextlib import contextmanager

import keras
import numpy as np

import bpscompress.keras as bps
from digits import digits

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    import bpscompress.tensorflow as hvd

    __all__ = ["hvd", "tf"]

# MXNet needs NumPy 1, on which Keras 3.16 can neither read nor save a variable.
if np.__version__ < "2":
    _as_array = keras.Variable.__array__
    keras.Variable.__array__ = lambda self, dtype=None: _as_array(self, dtype, copy=True)

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def batches(steps, parts=1, own=None, size=8):
    """Each step has `parts` batches. Returns the rows of those in `own`, or of all."""
    rows = np.arange(steps * parts * size).reshape(steps, parts, size) % 1400
    return [column[rows[:, own or slice(None)].ravel()] for column in digits()]


def mlp(seed=0, hidden=24, dtype=None):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(seed)
    layers = keras.layers.Dense(hidden, "tanh", dtype=dtype), keras.layers.Dense(10, dtype=dtype)
    return keras.Sequential([keras.Input((64,)), *layers])


def fit(model, optimizer, data, size=8, eager=False, **options):
    if optimizer is not None:
        model.compile(optimizer, LOSS, run_eagerly=eager)
    model.fit(*data, batch_size=size, shuffle=False, verbose=0, **options)
    return weights(model)


def share(steps, passes=1):
    return batches(steps, passes * bps.size(), slice(bps.rank(), None, bps.size()))


def array(tensor):
    return keras.ops.convert_to_numpy(tensor)


def weights(model):
    return np.concatenate([array(each).ravel() for each in model.weights])


def apply(optimizer, gradients, variables, graph=False):
    """Returns a function that applies any number times these gradients."""

    def step(factor):
        optimizer.apply([g if g is None else factor * g for g in gradients], variables)

    gradients = [g if g is None else keras.ops.convert_to_tensor(g, "float32") for g in gradients]
    step = tf.function(step) if graph and keras.backend.backend() == "tensorflow" else step
    return lambda factor=1.0: step(keras.ops.convert_to_tensor(factor, "float32"))


def zeros(*shapes):
    return [keras.Variable(np.zeros(s, "f4"), name=f"w{i}") for i, s in enumerate(shapes)]


@contextmanager
def warnings_about(text):
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        yield found
    found += [each for each in caught if text in str(each.message)]
