"""A model for driving algorithms through a front end's parameters, and the results in NumPy."""

import numpy as np

from bpscompress.algorithms import GradientAveraging, LocalSteps, Recipe

SHAPES = {"matrix": (12, 2, 5), "bias": (12,), "rare": (9, 8), "unused": (7, 7)}
STEPS, LR = 4, 0.5
ALGORITHMS = {
    "weights": lambda *model: LocalSteps(*model, Recipe(every=2, outer_lr=1, delay=0, fragments=1)),
    "low rank": GradientAveraging,
}
SETTINGS = {"weights": {}, "low rank": {"compressor": "powersgd", "rank": 2, "ef": "vanilla"}}


def inputs(rank, step):
    """The gradient of each is its weights plus this. Only worker 1 uses "rare"."""
    rng = np.random.default_rng([rank, step])
    used = ["matrix", "bias"] + ["rare"] * rank
    return {name: rng.standard_normal(SHAPES[name], "f4") for name in used}


def expected(kind, name):
    """One tensor's weights on two workers, after SGD from ones."""
    weights, residuals = np.ones((2, *SHAPES[name])), np.zeros((2, *SHAPES[name]))
    rows = SHAPES[name][0]
    q = np.random.default_rng(0).standard_normal((weights[0].size // rows, 2), "f4")
    for step in range(STEPS):
        own = [inputs(rank, step) for rank in range(2)]
        pairs = zip(weights, own, strict=True)
        gradients = np.array([w + x[name] if name in x else 0 * w for w, x in pairs])
        if kind == "weights":
            weights -= LR * gradients
            weights[:] = weights.mean(0) if step % 2 else weights
        elif len(SHAPES[name]) == 1 or not gradients.any():
            weights -= LR * gradients.mean(0)
        else:
            matrix = (gradients + residuals).mean(0).reshape(rows, -1)
            p = np.linalg.qr(matrix @ q)[0]
            q = matrix.T @ p
            result = (p @ q.T).reshape(SHAPES[name])
            residuals += gradients - result
            weights -= LR * result
    return weights[0]


def check(kind, workers, atol=1e-4):
    for name in SHAPES:
        np.testing.assert_array_equal(workers[0][name], workers[1][name])
        np.testing.assert_allclose(workers[0][name], expected(kind, name), atol=atol, err_msg=name)
