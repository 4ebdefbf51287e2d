"""`--model` with the user's own PyTorch code, state dict or safetensors file."""

import sys

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import bpscompress as bps
from bpscompress.bench.shapes import describe_model, read_model
from bpscompress.bench.steps import Gradients

CODE = """
import argparse
import torch
from torch import nn

argparse.ArgumentParser().parse_args()
print("building")

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, 8)
        self.embed_projection = nn.Linear(8, 20_000, bias=False)
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.head = nn.Linear(8, 50)
        self.head.weight = self.words.weight

net = Net()
build = lambda: Net()
huge = nn.Linear(10**6, 10**6, bias=False)
number = 3
needs_arguments = nn.Linear
needs_values = lambda: torch.ones(1).item()
lazy = nn.LazyLinear(3)
empty = nn.ReLU()
"""


def shapes(model):
    return {name: shape for name, (_, shape) in read_model(model).items()}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_nets").mkdir()
    (tmp_path / "own_nets/small.py").write_text(CODE)
    (tmp_path / "net.py").write_text(CODE)
    yield
    for name in ("own_nets", "own_nets.small"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "model", ["net.py:Net", "net.py:net", "own_nets/small.py:build", "own_nets.small:Net"]
)
def test_only_trained_parameters_count_and_tied_ones_count_once(model, capsys):
    expected = {"words.weight": (50, 8), "embed_projection.weight": (20_000, 8), "head.bias": (50,)}
    assert shapes(model) == expected
    assert describe_model(model)[1] == ["words.weight"]
    assert capsys.readouterr().out == ""


def test_a_model_takes_no_memory():
    assert shapes("net.py:huge") == {"weight": (10**6, 10**6)}


def test_the_exchange_benchmark_makes_gradients_for_it():
    assert Gradients("net.py:Net").of("words.weight", 0, 0).shape == (50, 8)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("net.py", "as in net.py:Net"),
        ("gone.py:Net", "there is no file gone.py"),
        ("no_such_package.nets:Net", "No module named 'no_such_package'"),
        ("net.py:biuld", "did you mean 'build'"),
        ("net.py:number", "but it gives int"),
        ("net.py:needs_arguments", "with no arguments raised TypeError"),
        ("net.py:needs_values", "save its state dict"),
        ("net.py:lazy", "weight is lazy"),
        ("net.py:empty", "no trainable parameters"),
        ("gone.safetensors", "cannot read gone.safetensors"),
    ],
)
def test_a_model_that_cannot_be_built_is_explained(model, message):
    with pytest.raises(bps.ConfigError, match=message):
        read_model(model)


@pytest.mark.parametrize("is_checkpoint", [False, True])
def test_a_state_dict_gives_its_weights_without_statistics_or_repeats(is_checkpoint):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    state = model.state_dict()
    torch.save({"epoch": 3, "model": state} if is_checkpoint else state, "m.pt")
    assert shapes("m.pt") == {name: each.shape for name, each in model.named_parameters()}


def test_safetensors_need_no_framework(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    arrays = {"w": np.ones((3, 5), "f2"), "ids": np.arange(3)}
    safetensors.numpy.save_file(arrays, "m.safetensors")
    assert shapes("m.safetensors") == {"w": (3, 5)}
    with pytest.raises(bps.ConfigError, match="needs PyTorch"):
        read_model("net.py:Net")


def test_files_that_hold_something_else_are_refused(tmp_path):
    torch.save(nn.Linear(2, 2), "module.pt")
    torch.save(torch.ones(2), "tensor.pt")
    (tmp_path / "text.safetensors").write_text("version https://git-lfs")
    for name, message in [
        ("module.pt", "could run code"),
        ("tensor.pt", "holds no floating-point weights"),
        ("text.safetensors", "is damaged"),
    ]:
        with pytest.raises(bps.ConfigError, match=message):
            read_model(name)
