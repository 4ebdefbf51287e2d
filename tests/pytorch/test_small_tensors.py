"""Which tensors skip the codec, in models that are made of small ones."""

import pytest
import torch
from torch import nn

import bpscompress.torch as bps
import nets as n

pytestmark = pytest.mark.xdist_group("torch")
UNSET = {"BYTEPS_MIN_COMPRESS_BYTES": ""}


class Adapted(nn.Module):
    """A frozen matrix with LoRA of rank 8."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(512, 512).requires_grad_(False)
        self.down, self.up = nn.Linear(512, 8, False), nn.Linear(8, 512, False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def ratio_of(model, optimizer):
    """In a step after the first, which also describes the tensors to the servers."""
    for _ in range(2):
        before = bps.stats().sent_bytes
        optimizer.zero_grad()
        model(torch.randn(4, 512)).square().mean().backward()
        optimizer.step()
    trained = sum(4 * p.numel() for p in model.parameters() if p.requires_grad)
    return trained / (bps.stats().sent_bytes - before)


@n.cases(
    [("hook", "AdamW", ("int4", 7.8)), ("optimizer", "SGD", ("topk k=1%", 79))],
    way=n.WAYS,
    kind=["SGD", "AdamW"],
    codec=[("int4", 7.8), ("topk k=1%", 79), ("onebit", 32)],
)
def test_lora_gets_about_the_ratio_of_the_codec_and_frozen_weights_no_state(two, way, kind, codec):
    params, expected = codec

    def work():
        torch.manual_seed(0)
        net = nn.Sequential(*(Adapted() for _ in range(6)))
        plain = getattr(torch.optim, kind)(net.parameters())
        model, optimizer = n.distributed(way, net, plain, params)
        ratio = ratio_of(model, optimizer)
        (saved,), _ = optimizer.state_dict()["param_groups"][0]["compression_state"].values()
        return ratio, len(saved) / (12 * 4 * 8 * 512)

    for ratio, copies in two.run(work, **UNSET):
        assert 0.7 * expected < ratio < expected
        assert copies < 5  # the frozen weights alone would be 32


@pytest.mark.parametrize(
    ("hidden", "params", "variable", "compressed"),
    [
        (1000, "onebit", "", ["0.weight", "2.weight", "0.bias"]),  # the small ones are 15%
        (2000, "onebit", "", ["0.weight", "2.weight"]),
        (2000, "onebit min_bytes=41", "", ["0.weight", "2.weight", "0.bias"]),
        (1000, {"compressor": "onebit", "min_bytes": "1e5"}, 0, ["0.weight"]),
        (1000, "onebit", 65536, ["0.weight"]),
    ],
)
def test_the_setting_wins_over_the_variable_and_that_over_the_model(
    monkeypatch, hidden, params, variable, compressed
):
    monkeypatch.setenv("BYTEPS_MIN_COMPRESS_BYTES", str(variable))
    bps.init()
    n.train(net := n.mlp(hidden=hidden), n.wrapped(net, compression_params=params), 1)
    found = {name[2:] for name, x in bps.stats().tensors.items() if "onebit" in x.compression}
    bps.shutdown()
    assert found == set(compressed)


def test_a_checkpoint_from_under_the_usual_threshold_keeps_its_momenta(two, tmp_path):
    def work(steps):
        net = n.mlp()
        optimizer = n.wrapped(net, n.sgd(net, momentum=0.9), compression_params=n.LOSSLESS)
        if steps.start:
            net.load_state_dict(torch.load(tmp_path / "model"))
            bps.load_state(tmp_path)
        found = n.train(net, optimizer, steps)
        bps.save_state(tmp_path)
        if bps.rank() == 0:
            torch.save(net.state_dict(), tmp_path / "model")
        return found, bps.stats().tensors["0/0.weight"].compression

    (_, before), _ = two.run(lambda: work(range(3)), BYTEPS_MIN_COMPRESS_BYTES=65536)
    (first, after), (second, _) = two.run(lambda: work(range(3, 6)), **UNSET)
    assert ("topk" in before, "topk" in after) == (False, True)
    net = n.mlp()
    expected = n.train(net, n.sgd(net, momentum=0.9, nesterov=True), 6, n.batch)
    n.assert_replicas_match([first, second], expected)


def test_updates_without_a_residual_follow_the_threshold_too(monkeypatch):
    monkeypatch.delenv("BYTEPS_MIN_COMPRESS_BYTES", raising=False)
    bps.init()
    net = Adapted()
    ratio = ratio_of(net, n.wrapped(net, compression_params="dithering k=7 exchange=updates"))
    bps.shutdown()
    assert 7 < ratio < 8


def test_a_checkpoint_loads_before_its_threshold_is_declared(monkeypatch, tmp_path):
    monkeypatch.delenv("BYTEPS_MIN_COMPRESS_BYTES", raising=False)
    found = []
    for is_resumed in False, True:
        bps.init()
        if is_resumed:
            bps.load_state(tmp_path)
        net = n.mlp()
        optimizer = n.wrapped(net, compression_params="topk k=10%")
        if is_resumed:
            net.load_state_dict(torch.load(tmp_path / "model"))
        else:
            n.train(net, optimizer, 2)
            bps.save_state(tmp_path)
            torch.save(net.state_dict(), tmp_path / "model")
        found.append(n.train(net, optimizer, range(2, 4)))
        bps.shutdown()
    n.assert_replicas_match(found, found[0], atol=0)


@pytest.mark.parametrize("value", ["-1", "64KB", "0.5"])
def test_a_bad_threshold_is_refused(alone, value):
    with pytest.raises(bps.ConfigError, match="min_bytes"):
        n.wrapped(n.mlp(), compression_params=f"int4 min_bytes={value}")
