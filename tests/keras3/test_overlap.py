"""Under `fit` on PyTorch gradients leave during the backward pass, which changes no result."""

from contextlib import suppress
from unittest import mock

import numpy as np
import pytest

pytestmark = pytest.mark.xdist_group("keras")
STEPS = 8


def both_ways(on_torch, meddle=None, settings="topk k=10% momentum=nesterov", **options):
    """For each step, whether the last layer's gradient had left before the first layer's was made.
    `meddle` runs at that moment."""

    def work(k, overlaps):
        model, calls, early = k.mlp(), [], []
        schedule = k.keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.8)
        optimizer = k.bps.DistributedOptimizer(
            k.keras.optimizers.SGD(schedule, 0.9, nesterov=True, loss_scale_factor=8),
            compression_params=settings,
            **options,
        )

        def in_backward(_):
            early.append(any(name.endswith("dense_1/kernel") for name in calls))
            if meddle:
                meddle(k, model, len(early))

        def count(engine, name, *arguments, **more):
            calls.append(name)
            return usual(engine, name, *arguments, **more)

        from bpscompress.exchange.engine import Engine
        from bpscompress.keras import _compat

        usual, is_own = Engine.sum, _compat.is_in_own_train_step
        model.layers[0].kernel.value.register_hook(in_backward)
        clear = k.keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: calls.clear()
        )
        with (
            mock.patch.object(Engine, "sum", count),
            mock.patch.object(_compat, "is_in_own_train_step", is_own if overlaps else bool),
        ):
            with suppress(ZeroDivisionError):
                k.fit(model, optimizer, k.share(STEPS), callbacks=[clear])
            if len(early) < STEPS:
                k.fit(model, None, k.share(STEPS - len(early)), callbacks=[clear])
        return k.weights(model).tobytes(), early

    ours, plain = (on_torch.run(lambda k, x=x: work(k, x)) for x in (True, False))
    assert len({weights for weights, _ in (*ours, *plain)}) == 1
    assert np.isfinite(np.frombuffer(ours[0][0], "f4")).all()
    assert not any(plain[0][1])
    return "".join(".x"[each] for each in ours[0][1])


def test_from_the_third_step_on_gradients_leave_early(on_torch):
    assert both_ways(on_torch) == "..xxxxxx"


def test_a_worker_whose_batch_counts_for_nothing_sends_zeros_early_too(on_torch):
    assert both_ways(on_torch, global_batch_count_per_step=1) == "..xxxxxx"


@pytest.mark.parametrize(
    "options", [{"backward_passes_per_step": 2}, {"settings": "powersgd rank=1"}], ids=str
)
def test_accumulation_and_powersgd_wait_for_the_end_of_the_pass(on_torch, options):
    assert both_ways(on_torch, **options) == "........"


@pytest.mark.parametrize(
    ("steps", "expected"), [({4, 6}, "..xxxxxx"), ({4, 5}, "..xxx...")], ids=["seldom", "twice"]
)
@pytest.mark.parametrize("change", ["in place", "dropped"])
def test_a_gradient_that_changes_on_one_worker_is_sent_again(on_torch, steps, expected, change):
    def meddle(k, model, step):
        if step in steps and k.bps.rank() == 1:
            weight = model.layers[1].kernel.value
            weight.grad = weight.grad.mul_(3) if change == "in place" else None

    assert both_ways(on_torch, meddle) == expected


def test_a_pass_that_raises_leaves_no_trace(on_torch):
    assert both_ways(on_torch, lambda k, model, step: 1 / (step - 4)).endswith("xxx")


def test_a_train_step_of_ones_own_may_do_anything_to_its_gradients(on_torch):
    def work(k):
        class Clipped(k.keras.Sequential):
            def train_step(self, data):
                self.zero_grad()
                self.optimizer.scale_loss(k.LOSS(data[1], self(data[0]))).backward()
                gradients = [each.value.grad for each in self.trainable_weights]
                for gradient in gradients:
                    gradient.data.zero_()  # which PyTorch does not count as a write
                self.optimizer.apply(gradients, self.trainable_weights)
                return {}

        model = Clipped([k.keras.Input((64,)), *k.mlp().layers])
        before = k.weights(model)
        return (k.fit(model, k.bps.DistributedOptimizer("sgd"), k.share(STEPS)) == before).all()

    assert on_torch.run(work) == [True, True]


def test_only_some_workers_may_accumulate(on_torch):
    def work(k):
        passes = 1 + k.bps.rank()
        optimizer = k.bps.DistributedOptimizer("sgd", backward_passes_per_step=passes)
        return k.fit(k.mlp(), optimizer, k.share(4, passes)).tobytes()

    assert len({*on_torch.run(work)}) == 1


def test_after_a_pass_that_raised_another_backward_pass_sends_nothing(on_torch):
    def work(k):
        model, steps = k.mlp(), iter([1, 1, 1, 0])
        hook = model.layers[1].kernel.value.register_hook(lambda x: x * (1 / next(steps)))
        with suppress(ZeroDivisionError):
            k.fit(model, k.bps.DistributedOptimizer("sgd"), k.share(STEPS))
        hook.remove()
        if k.bps.rank() == 0:
            model(k.share(1)[0]).sum().backward()
        k.bps.barrier()
        return k.bps.stats().tensors["0/dense/kernel"].raw_bytes // (4 * 64 * 24)

    assert on_torch.run(work) == [3, 3]
