"""Which way an adapter chooses for an optimizer, and which optimizers it refuses."""

import pytest
import torch

from bpscompress import ConfigError
from bpscompress.adapters.method import Method


def named(name):
    """The libraries' own optimizers are known by their names alone."""
    return type(name, (torch.optim.AdamW,), {})([torch.zeros(1, requires_grad=True)])


@pytest.mark.parametrize(
    ("name", "every", "message"),
    [
        ("AdaLomo", None, "updates the weights in the backward pass"),
        ("LayerWiseDummyOptimizer", None, "updates the weights in the backward pass"),
        ("AdamWScheduleFree", 2, "would undo the other workers' changes"),
        ("ZeroRedundancyOptimizer", "auto", "would undo the other workers' changes"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused_by_name(name, every, message):
    with pytest.raises(ConfigError, match=f"{name} .*{message}"):
        Method(None, every).for_optimizers([named(name)])


def test_an_adam_that_keeps_its_own_weights_gets_a_codec_on_its_gradients():
    chosen = [Method(None, None).for_optimizers([named(x)]) for x in ("Mine", "AdamWScheduleFree")]
    assert [(x.compression_params, x.every) for x in chosen] == [(None, 1), ("int4", None)]
