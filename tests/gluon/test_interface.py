"""The trainer's arguments and refusals, in a job of one."""

import copy
import pickle
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bpscompress.mxnet as bps
import models as m
from bpscompress._log import log
from jobs import TESTS
from models import LOSSLESS, ONEBIT, TOPK, mx

pytestmark = pytest.mark.usefixtures("alone")
NAG = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01}


def gluons_nag(steps):
    net = m.mlp()
    return m.train(net, mx.gluon.Trainer(net.collect_params(), "nag", NAG), steps)


@pytest.mark.parametrize(
    "form",
    [lambda p: p, lambda p: dict(p.items()), lambda p: list(p.values())[::-1] * 2],
    ids=["ParameterDict", "dict", "list with repeats"],
)
def test_every_form_of_params_trains_and_no_argument_is_changed(form):
    net, options, compression = m.mlp(), dict(NAG), dict(LOSSLESS)
    trainer = bps.DistributedTrainer(form(net.collect_params()), "sgd", options, 0, compression)
    assert [param.name for param in trainer._params] == ["a_bias", "a_weight", "b_bias", "b_weight"]
    assert_allclose(m.train(net, trainer, 5), gluons_nag(5), atol=1e-6)
    assert (options, compression) == (NAG, LOSSLESS)


def test_an_optimizer_object_is_unwrapped_keeps_its_momentum_and_stays_in_charge():
    net, optimizer = m.mlp(), mx.optimizer.SGD(**NAG)
    with pytest.warns(UserWarning, match="unwraps"):
        trainer = bps.DistributedTrainer(
            net.collect_params(), bps.DistributedOptimizer(optimizer), compression_params=LOSSLESS
        )
    trained = m.train(net, trainer, 5)
    assert_allclose(trained, gluons_nag(5), atol=1e-6)
    assert (optimizer.momentum, optimizer.wd) == (0.9, 0.01)
    optimizer.set_learning_rate(0)
    assert_array_equal(m.train(net, trainer, 1), trained)
    optimizer.momentum = 0.5
    with pytest.raises(bps.ConfigError, match=r"momentum changed from 0\.9 to 0\.5"):
        m.train(net, trainer, 1)


def test_horovods_keywords():
    net = m.mlp()
    net[1].weight.byteps_compressor_type = "none"
    options = {"gradient_predivide_factor": 8, "prefix": "gen", "num_groups": 2}
    trainer = bps.DistributedTrainer(
        net.collect_params(), "nag", NAG, compression=bps.Compression.fp16, **options
    )
    assert_allclose(m.train(net, trainer, 5), gluons_nag(5), atol=2e-4)
    tensors = bps.stats().tensors
    assert tensors["gen/a_weight"].compression == "values=float16"
    assert tensors["gen/b_weight"].compression == "none"


def test_attributes_set_after_the_trainer_was_made_still_count():
    net = m.mlp()
    trainer = bps.DistributedTrainer(net.collect_params(), "sgd", None, 0, {"fp16": True})
    net[0].weight.byteps_compressor_values = "bfloat16"
    m.train(net, trainer, 1)
    assert bps.stats().tensors["gradient_1"].compression == "values=bfloat16"


@pytest.mark.parametrize(
    ("optimizer", "options", "params", "passed"),
    [
        ("sgd", {}, TOPK, True),
        ("sgd", {"momentum": 0.9}, TOPK | {"momentum": "nesterov"}, True),
        ("sgd", {"momentum": 0.9}, TOPK, False),
        ("adam", {}, TOPK, False),
    ],
)
def test_the_lr_is_passed_only_when_the_update_is_lr_times_result(
    optimizer, options, params, passed
):
    def second_result(lr):
        net = m.mlp()
        trainer = bps.DistributedTrainer(net.collect_params(), optimizer, options, 0, params)
        m.train(net, trainer, 1)
        trainer.set_learning_rate(lr)
        m.train(net, trainer, [1])
        return net[0].weight.grad().asnumpy()

    assert (second_result(0.01) != second_result(0.001)).any() == passed


def test_a_cast_in_mid_run_is_followed():
    net = m.mlp()
    trainer = bps.DistributedTrainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
    other = m.mlp()
    reference = mx.gluon.Trainer(other.collect_params(), "sgd", {"learning_rate": 0.1})
    for each, stepper in ((net, trainer), (other, reference)):
        m.train(each, stepper, 2)
        each.cast("float64")
        m.train(each, stepper, 2, lambda step: [a.astype("float64") for a in m.batch(step)])
    assert_allclose(m.weights(net), m.weights(other), atol=1e-7)


def test_gradients_written_by_hand_are_exchanged():
    net = m.mlp()
    trainer = bps.DistributedTrainer(net.collect_params(), "sgd", None, 0, TOPK)
    for _ in range(2):
        net[1].bias.grad()[:] = mx.nd.arange(10)
        trainer.allreduce_grads()
        assert np.count_nonzero(net[1].bias.grad().asnumpy()) == 1


@pytest.mark.filterwarnings("ignore:.*training suffers")
def test_a_string_gets_the_safe_defaults_and_bytepss_spellings_do_not():
    def applied(make_trainer):
        net = m.mlp()
        net[1].weight.byteps_compressor_type = "onebit"
        m.train(net, make_trainer(net.collect_params()), 1)
        label = max(name for name in bps.stats().tensors if name.endswith("/a_weight"))[0]
        return [bps.stats().tensors[f"{label}/{x}_weight"].compression for x in "ab"]

    def pickled(settings):
        wrapped = bps.DistributedOptimizer(mx.optimizer.SGD(), compression_params=settings)
        return lambda params: mx.gluon.Trainer(params, pickle.loads(pickle.dumps(wrapped)))

    def trainer(settings):
        return lambda params: bps.DistributedTrainer(params, "sgd", None, 0, settings)

    bps.DistributedTrainer(m.mlp().collect_params(), "sgd")  # whose names go by index
    for make in (trainer, pickled):
        assert applied(make("onebit")) == ["onebit scaling=true ef=vanilla", "onebit"]
        assert applied(make({"compressor": "topk", "k": 0.01})) == ["topk k=1%", "onebit"]


def test_the_distributed_optimizer_serves_gluons_own_trainer_and_can_be_copied():
    wrapped = bps.DistributedOptimizer(mx.optimizer.SGD(**NAG), compression_params=LOSSLESS)
    for optimizer in (copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped)), wrapped):
        net = m.mlp()
        trainer = mx.gluon.Trainer(net.collect_params(), optimizer)
        assert_allclose(m.train(net, trainer, 4), gluons_nag(4), atol=1e-6)
    assert bps.stats().tensors["2/a_weight"].compression.startswith("topk")


def test_one_line_of_the_log_describes_all_of_a_distributed_optimizers_tensors(monkeypatch):
    net, lines = m.mlp(), []
    monkeypatch.setattr(log, "info", lambda text, *values: lines.append(text % values))
    net[1].weight.byteps_compressor_type = "ternary"
    params = "onebit exchange=gradients"
    wrapped = bps.DistributedOptimizer(mx.optimizer.Adam(), compression_params=params)
    m.train(net, mx.gluon.Trainer(net.collect_params(), wrapped), 2)
    assert [("onebit" in line, "ternary" in line) for line in lines] == [(True, True)]


def test_a_distributed_optimizer_saved_in_format_1_opens():
    optimizer = pickle.loads((TESTS / "stored/distributed-optimizer-v1.pickle").read_bytes())
    net = m.mlp()
    trainer = mx.gluon.Trainer(net.collect_params(), optimizer)
    assert_allclose(m.train(net, trainer, 4), gluons_nag(4), atol=1e-6)
    assert bps.stats().tensors["0/a_weight"].compression.startswith("topk")


def test_a_distributed_optimizer_saved_in_format_2_brings_its_momentum():
    """After the first three steps of NAG without weight decay, under LOSSLESS."""
    net, twin = m.mlp(), m.mlp()
    for each in (twin, net):
        gluons = mx.gluon.Trainer(each.collect_params(), "nag", NAG | {"wd": 0})
        m.train(each, gluons, 3)
    optimizer = pickle.loads((TESTS / "stored/distributed-optimizer-v2.pickle").read_bytes())
    optimizer.rescale_grad = 1  # a new trainer would divide by the last batch's size again
    ours = mx.gluon.Trainer(twin.collect_params(), optimizer)
    assert_allclose(m.train(twin, ours, [3, 4]), m.train(net, gluons, [3, 4]), atol=1e-6)


def test_a_net_can_be_copied_while_it_has_a_trainer():
    net = m.mlp()
    trained = m.train(net, bps.DistributedTrainer(net.collect_params(), "sgd"), 1)
    assert_array_equal(m.weights(copy.deepcopy(net)), trained)


def test_mxnets_numpy_arrays(jobs):
    def work():
        values = m.mlp().collect_params()
        mx.npx.set_np()
        net = m.mlp()
        for name, param in net.collect_params().items():
            param.set_data(values[name].data().as_np_ndarray())
        trainer = bps.DistributedTrainer(net.collect_params(), "sgd", NAG, 0, LOSSLESS)
        assert bps.allreduce(mx.np.array(3.0)).item() == 3
        return m.train(net, trainer, 3, lambda s: [a.as_np_ndarray() for a in m.share(s)])

    done = jobs.call(command := jobs.worker_command(work))
    assert done.returncode == 0, done.stderr
    assert_allclose(jobs.results(command, 1)[0], gluons_nag(3), atol=1e-6)


def descend(make_trainer, steps, dtype="float32", finish=None):
    """The weight after each step, where a step is the batch size and each sample's gradient."""
    param = mx.gluon.Parameter("w", shape=(1,), dtype=dtype)
    param.initialize(mx.init.Zero())
    trainer, history = make_trainer([param]), []
    for size, gradient in steps:
        with mx.autograd.record():
            loss = param.data() * (size * gradient)
        loss.backward()
        (finish or type(trainer).step)(trainer, size)
        history.append(param.data().asscalar())
    return np.array(history, "f8")


def exchange_then_update(trainer, size):
    trainer.allreduce_grads()
    trainer.update(size)


def with_trainer(options):
    return lambda params: bps.DistributedTrainer(params, "sgd", options, 0, LOSSLESS)


def with_optimizer(options):
    wrapped = bps.DistributedOptimizer(mx.optimizer.SGD(**options), compression_params=LOSSLESS)
    return lambda params: mx.gluon.Trainer(params, wrapped)


@pytest.mark.parametrize(
    ("make", "finish", "rtol"),
    [
        (with_trainer, None, 1e-4),
        (with_optimizer, None, 1e-4),
        (with_trainer, exchange_then_update, 0.02),
    ],
)
def test_a_short_batch_makes_an_ordinary_step(make, finish, rtol):
    steps = [(128, 0.1)] * 30 + [(4, 0.1)] + [(128, 0.1)] * 3 + [(32, 0.1)] * 30
    expected = descend(lambda params: mx.gluon.Trainer(params, "nag", NAG), steps)
    assert_allclose(np.diff(descend(make(NAG), steps, finish=finish)), np.diff(expected), rtol)


@pytest.mark.parametrize("make", [with_trainer, with_optimizer])
def test_float16_under_a_loss_scale_does_not_overflow_where_gluon_does_not(make):
    options = {"learning_rate": 0.001, "momentum": 0.9, "multi_precision": True}
    steps = [(32768, 1)] * 2 + [(1024, 8)] * 30
    expected = descend(lambda params: mx.gluon.Trainer(params, "nag", options), steps, "float16")
    assert_allclose(descend(make(options), steps, "float16"), expected, 2e-3, equal_nan=False)


def test_a_stale_gradient_is_refused_before_anything_is_sent():
    trainer = bps.DistributedTrainer(m.mlp().collect_params(), "sgd", None, 0, ONEBIT)
    with pytest.raises(UserWarning, match=r"a_bias.*ignore_stale_grad"):
        trainer.step(1)
    assert "gradient_0" not in bps.stats().tensors


@pytest.mark.parametrize(
    ("attribute", "arguments", "message"),
    [
        (("byteps_compressor_type", "top_kk"), {}, "a_weight: unknown compressor 'top_kk'"),
        (("byteps_ef_typo", "vanilla"), {}, "a_weight: .* did you mean 'byteps_ef_type'"),
        (("byteps_momentum_type", "nesterov"), {}, "a_weight: .* SGD without momentum"),
        (None, {"optimizer": "adam", "compression_params": LOSSLESS}, "the optimizer is Adam"),
        (None, {"compression_params": {"eff": "vanilla"}}, "unknown key 'eff'; did you mean 'ef'"),
        (None, {"compression_params": ["onebit"]}, "must be a dict or a string"),
        (None, {"compression": "fp16"}, "compression must be"),
        (None, {"root_rank": 2}, "root_rank is 2"),
        (None, {"gradient_predivide_factor": 0}, "gradient_predivide_factor must be"),
        (None, {"params": []}, "collect_params"),
    ],
)
def test_a_bad_setting_fails_when_the_trainer_is_made(attribute, arguments, message):
    net = m.mlp()
    if attribute:
        setattr(net[0].weight, *attribute)
    with pytest.raises(bps.ConfigError, match=message):
        bps.DistributedTrainer(**{"params": net.collect_params(), "optimizer": "sgd"} | arguments)


def test_unsuitable_tensors_and_missing_names_are_explained():
    bps.init(lazy=False)
    with pytest.raises(bps.ConfigError, match="w: expected an NDArray, not ndarray"):
        bps.byteps_push_pull(np.ones(2), name="w")
    with pytest.raises(bps.ConfigError, match="bool is not supported"):
        bps.allreduce_(mx.np.array([True], dtype="bool"))
    with pytest.raises(bps.Error, match="'join' is not offered"):
        bps.join()
    assert not hasattr(bps, "SyncBatchNorm")


def test_another_major_version_of_mxnet_is_refused_by_name(jobs):
    (jobs.cwd / "mxnet.py").write_text("__version__ = '2.0.0b1'")
    done = jobs.call([sys.executable, "-c", "import bpscompress.mxnet"])
    assert "MXNet 2.0.0b1 has another Gluon" in done.stderr


def test_a_step_that_is_refused_for_one_parameter_has_sent_none():
    net = m.mlp()
    trainer = bps.DistributedTrainer(net.collect_params(), "sgd", {"learning_rate": 0.1}, 0, TOPK)
    m.train(net, trainer, 1)
    sent = {name: each.sent_bytes for name, each in bps.stats().tensors.items()}
    net.collect_params()["a_bias"].lr_mult = -1  # the last to be sent
    with pytest.raises(bps.ConfigError, match="gradient_0: lr"):
        m.train(net, trainer, 1)
    mx.nd.waitall()
    assert all(bps.stats().tensors[x].sent_bytes == sent[x] for x in sent if "gradient" in x)
