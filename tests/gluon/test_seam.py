"""Other algorithms than gradient averaging, on Gluon's parameters."""

import numpy as np
import pytest

import bpscompress
import seam_cases as cases
from bpscompress.algorithms import UpdateRule
from bpscompress.mxnet._parameter import MxParameter
from models import mx


@pytest.mark.parametrize(
    ("kind", "dtype", "devices"),
    [
        ("weights", "float32", 1),
        ("weights", "float16", 1),
        ("low rank", "float32", 1),
        ("low rank", "float32", 2),
    ],
)
def test_an_algorithm_runs_on_gluons_parameters(pair, kind, dtype, devices):
    def work():
        job = bpscompress.default_job()
        params = {x: mx.gluon.Parameter(x, shape=y, dtype=dtype) for x, y in cases.SHAPES.items()}
        for param in params.values():
            param.initialize(mx.init.One(), [mx.cpu(i) for i in range(devices)])
        options = cases.SETTINGS[kind], UpdateRule("SGD", 0)
        lent = {x: MxParameter(f"m/{x}", params[x], *options) for x in params}
        algorithm = cases.ALGORITHMS[kind](job, "m", lent.values())
        trainer = mx.gluon.Trainer(params, "sgd", {"learning_rate": cases.LR}, kvstore=None)
        for step in range(cases.STEPS):
            for name, x in cases.inputs(job.rank, step).items():
                for weight in params[name].list_data():
                    with mx.autograd.record():
                        loss = (weight + mx.nd.array(x, weight.context, dtype)) ** 2 / (2 * devices)
                    loss.backward()
                algorithm.gradient_ready(lent[name], lent[name].gradient())
            algorithm.before_step()
            trainer.update(1, ignore_stale_grad=True)
            algorithm.after_step()
        return {name: param.list_data()[-1].asnumpy() for name, param in params.items()}

    cases.check(kind, pair.run(work), 1e-2 if dtype == "float16" else 1e-4)


def test_a_sparse_gradient_is_read_and_written_as_a_dense_one(alone):
    table = mx.gluon.nn.Embedding(3, 2, sparse_grad=True)
    table.initialize()
    with mx.autograd.record():
        rows = table(mx.nd.array([1]))
    rows.backward()
    gradient = MxParameter("table", table.weight, {}, UpdateRule("SGD", 0)).gradient()
    gradient.write(gradient.read().astype(np.float64) + 2)
    assert table.weight.grad().asnumpy().tolist() == [[2, 2], [3, 3], [2, 2]]
