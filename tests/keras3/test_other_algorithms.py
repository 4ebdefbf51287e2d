"""Other algorithms than gradient averaging, on Keras's variables."""

import numpy as np
import pytest

import bpscompress
import seam_cases as cases
from bpscompress.algorithms import GradientAveraging, Scaling

pytestmark = pytest.mark.xdist_group("keras")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", cases.ALGORITHMS)
def test_an_algorithm_runs_on_kerass_variables(workers, kind, dtype):
    def work(k):
        from bpscompress.keras._backend import backend
        from bpscompress.keras._parameter import KerasParameter

        job, ops, sgd = bpscompress.default_job(), k.keras.ops, k.keras.optimizers.SGD(cases.LR)
        variables = {x: k.keras.Variable("ones", y, dtype, name=x) for x, y in cases.SHAPES.items()}
        sgd.build(list(variables.values()))
        lent = {name: KerasParameter(variable, backend()) for name, variable in variables.items()}
        for parameter in lent.values():
            parameter.configure(cases.SETTINGS[kind], None)
        algorithm = cases.ALGORITHMS[kind](job, "m", lent.values())
        for step in range(cases.STEPS):
            for name, x in cases.inputs(job.rank, step).items():
                lent[name].lend(ops.stop_gradient(variables[name] + ops.cast(x, dtype)))
                algorithm.gradient_ready(lent[name], lent[name].gradient())
            algorithm.before_step()
            with k.warnings_about("Gradients do not exist"):
                sgd.apply([each.take_result() for each in lent.values()], variables.values())
            algorithm.after_step()
        return {name: k.array(ops.cast(each, "float32")) for name, each in variables.items()}

    cases.check(kind, workers.run(work), 0.1 if dtype == "bfloat16" else 1e-4)


def test_lent_weights_follow_the_variable_and_can_be_averaged_where_they_lie(workers):
    def work(k):
        from bpscompress.keras._backend import backend
        from bpscompress.keras._parameter import KerasParameter

        job, (variable,) = bpscompress.default_job(), k.zeros(())
        weights = KerasParameter(variable, backend()).weights()
        variable.assign(job.rank)
        weights.start(job.engine, GradientAveraging(job, "m").sum_for("w", Scaling()))()
        mean, values = weights.read().item(), np.array(7.0)
        weights.write(values)
        values += 1
        return mean, k.array(variable).item()

    assert workers.run(work) == [(0.5, 7)] * 2
