"""The algorithms, on a front end of NumPy arrays, against plain versions in one process."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bpscompress as bps
from bpscompress.algorithms import (
    GradientAveraging,
    LocalSteps,
    Parameter,
    Recipe,
    Tensor,
    UpdateRule,
)
from bpscompress.compression.parse import parse_spec
from bpscompress.runtime.handle import Handle
from forked import torch_is_slow

SHAPES = {"matrix": (12, 2, 5), "bias": (12,), "scalar": (), "rare": (9, 8), "unused": (7, 7)}
LR, WORKERS, STEPS = np.float32(0.1), 3, 8

ALGORITHMS = {
    "gradients": GradientAveraging,
    "weights": lambda *model: LocalSteps(*model, Recipe(every=2, outer_lr=1, delay=0, fragments=1)),
    "low rank": GradientAveraging,
}


class HostTensor(Tensor):
    def __init__(self, array):
        self._array = array

    def read(self):
        return self._array

    def write(self, values):
        self._array[...] = values

    def start(self, engine, sum_for):
        return Handle(engine, sum_for((self._array.dtype, self._array.shape)), self._array).wait


class Array(Parameter):
    def __init__(self, name, values, settings):
        self.name, self.values, self.grad, self._settings = name, values, None, settings

    def weights(self):
        return HostTensor(self.values)

    def gradient(self):
        self.grad = np.zeros_like(self.values) if self.grad is None else self.grad
        return HostTensor(self.grad)

    def compression(self):
        return parse_spec(self.name, self._settings)


def initial():
    return {name: np.full(shape, 0.5, "f4") for name, shape in SHAPES.items()}


def gradients(weights, rank, step):
    """Only worker 1 ever uses "rare", and nobody "unused"."""
    rng = np.random.default_rng([rank, step])
    used = ["matrix", "bias", "scalar"] + ["rare"] * (rank == 1)
    return {x: np.asarray(weights[x] + rng.standard_normal(SHAPES[x], "f4")) for x in used}


class Model:
    def __init__(self, kind, settings="none", label="m", weights=None, rank=2):
        self.weights = weights or initial()
        settings = f"powersgd rank={rank}" if kind == "low rank" else settings
        self.parameters = {x: Array(f"{label}/{x}", self.weights[x], settings) for x in SHAPES}
        self.algorithm = ALGORITHMS[kind](bps.default_job(), label, self.parameters.values())

    def train(self, steps):
        for step in steps:
            own = gradients(self.weights, bps.rank(), step)
            for name in sorted(own, reverse=bps.rank() == 2):
                self.parameters[name].grad = own[name]
                self.algorithm.gradient_ready(self.parameters[name], HostTensor(own[name]))
            self.algorithm.before_step()
            for parameter in self.parameters.values():
                if parameter.grad is not None:
                    parameter.values -= LR * parameter.grad
                parameter.grad = None
            self.algorithm.after_step()
        return {name: values.copy() for name, values in self.weights.items()}


def plain_gradients(approximate=lambda name, everyone: np.mean(everyone, 0)):
    weights = initial()
    for step in range(STEPS):
        own = [gradients(weights, rank, step) for rank in range(WORKERS)]
        for name in own[1]:
            zeros = np.zeros(SHAPES[name])
            weights[name] -= LR * approximate(name, [each.get(name, zeros) for each in own])
    return weights


def plain_weights():
    replicas = [initial() for _ in range(WORKERS)]
    for step in range(STEPS):
        for rank, weights in enumerate(replicas):
            for name, gradient in gradients(weights, rank, step).items():
                weights[name] -= LR * gradient
        if step % 2:
            means = {name: np.mean([each[name] for each in replicas], 0) for name in SHAPES}
            replicas = [{name: np.array(x) for name, x in means.items()} for _ in replicas]
    return replicas[0]


def plain_low_rank():
    """PowerSGD is linear, so one process can run it on the mean gradient."""
    memory = {}

    def approximate(name, everyone):
        if (mean := np.mean(everyone, 0)).ndim < 2:
            return mean
        first = np.random.default_rng(0).standard_normal((mean[0].size, 2), "f4")
        q, residual = memory.get(name, (first, 0))
        m = mean.reshape(len(mean), -1) + residual
        p = np.linalg.svd(m @ q, full_matrices=False)[0]
        memory[name] = m.T @ p, m - p @ p.T @ m
        return (p @ p.T @ m).reshape(mean.shape)

    return plain_gradients(approximate)


PLAIN = {"gradients": plain_gradients, "weights": plain_weights, "low rank": plain_low_rank}


def test_each_gives_all_workers_the_weights_of_its_plain_version(run):
    def work():
        return [Model(x, label=x).train(range(STEPS)) for x in ALGORITHMS]

    everyone = run(work, WORKERS, BYTEPS_MIN_COMPRESS_BYTES=0)
    for index, expected in enumerate(PLAIN[kind]() for kind in ALGORITHMS):
        for name in SHAPES:
            assert_allclose(everyone[0][index][name], expected[name], atol=2e-5, err_msg=name)
            for other in everyone[1:]:
                assert_array_equal(other[index][name], everyone[0][index][name])


def compressed_names():
    return [name for name, tensor in bps.stats().tensors.items() if tensor.compression != "none"]


@torch_is_slow
def test_each_resumes_with_the_same_bits_by_either_way_of_saving(backend, tmp_path):
    def work():
        # A state dict lacks the residual of a separate server, so there only save_state has all.
        whole = bps.default_job().engine.backend == "torch"
        for kind, saved_at in itertools.product(ALGORITHMS, (1, 4)):
            label = f"{kind} {saved_at}"
            model = Model(kind, "topk k=20%", label)
            weights, own = model.train(range(saved_at)), model.algorithm.state_dict()
            bps.save_state(tmp_path)
            expected = model.train(rest := range(saved_at, STEPS))

            def resumed(label, load, kind=kind, weights=weights, rest=rest):
                again = Model(kind, "topk k=20%", label, {x: weights[x].copy() for x in weights})
                load(again.algorithm)
                return again.train(rest)["matrix"]

            assert_array_equal(
                resumed(label, lambda _: bps.load_state(tmp_path)), expected["matrix"]
            )
            by_dict = resumed(f"{label} again", lambda x, own=own: x.load_state_dict(own))
            if whole or not any(x.startswith(label) for x in compressed_names()):
                assert_array_equal(by_dict, expected["matrix"])
            anew = resumed(f"{label} anew", lambda _: None)
            if saved_at % 2:  # in mid-round for an algorithm that exchanges every second step
                assert np.array_equal(anew, by_dict) == (not own), "only state makes a difference"

    backend(work, 2)


def test_in_a_job_of_another_size_all_get_the_mean_residual_and_rank_0s_other_state(run):
    def state_of(model):
        return model.algorithm.state(model.parameters["matrix"])

    def before():
        (model := Model("low rank")).train(range(2))
        bps.save_state("a")
        return state_of(model)

    def after():
        bps.load_state("a")
        return state_of(Model("low rank"))

    saved = run(before, 2, BYTEPS_MIN_COMPRESS_BYTES=0)
    for loaded in run(after, 3):
        assert_array_equal(loaded["q"], saved[0]["q"])
        assert_allclose(
            loaded["own_residual"], (saved[0]["own_residual"] + saved[1]["own_residual"]) / 2
        )


def test_an_overflow_leaves_the_low_rank_state_as_it_was(alone):
    (model := Model("low rank")).train(range(1))
    matrix = model.parameters["matrix"]
    before = dict(model.algorithm.state(matrix))
    matrix.grad = np.full(SHAPES["matrix"], np.inf, "f4")
    with np.errstate(all="ignore"):
        model.algorithm.gradient_ready(matrix, matrix.gradient())
        model.algorithm.before_step()
    assert not np.isfinite(matrix.grad).any()
    np.testing.assert_equal(model.algorithm.state(matrix), before)


def test_low_rank_state_that_was_saved_at_another_rank_takes_the_new_one(alone):
    (model := Model("low rank")).train(range(1))
    again = Model("low rank", label="again", rank=3)
    again.algorithm.load_state_dict(model.algorithm.state_dict())
    again.train(range(1))
    assert again.algorithm.state(again.parameters["matrix"])["q"].shape == (10, 3)


def test_state_that_is_no_plain_array_is_refused_by_name(alone, tmp_path):
    Model("low rank").algorithm.state()["odd"] = np.array([{}])
    for save in (lambda: bps.save_state(tmp_path), bps.default_job().state_dict):
        with pytest.raises(bps.ConfigError, match=r"'odd'.*object"):
            save()


@pytest.mark.parametrize(
    ("rule", "plain", "taken"),
    [
        (UpdateRule("SGD", 0.0), True, True),
        (UpdateRule("SGD", 0.9), False, True),
        (UpdateRule("SGD", 0.0, is_direct=False), False, False),
        (UpdateRule("Adam"), False, False),
    ],
)
def test_residuals_follow_the_lr_only_where_the_update_is_its_multiple(rule, plain, taken):
    assert (rule.follows_lr(False), rule.follows_lr(True)) == (plain, taken)
