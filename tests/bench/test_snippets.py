"""The lines that `advise` prints run in each framework. test_advise.py runs those for NumPy."""

import json
import sys

import pytest

from bpscompress.bench import snippets
from bpscompress.compression.parse import parse_spec
from commands import needs_mxnet, slow
from jobs import free_port

TORCH = """
import torch
model = torch.nn.Linear(256, 256)
if framework == "ddp":
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
options = {"lr": 0.1, "momentum": 0.9} if is_sgd else {}
optimizer = (torch.optim.SGD if is_sgd else torch.optim.AdamW)(model.parameters(), **options)

def train():
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 256)).square().mean().backward()
        optimizer.step()
"""
KERAS = """
import keras, numpy
model = keras.Sequential([keras.Input((256,)), keras.layers.Dense(256)])
optimizer = keras.optimizers.SGD(momentum=0.9) if is_sgd else keras.optimizers.AdamW()
loss, x, y = "mse", *numpy.random.randn(2, 96, 256)
train = lambda: None
"""
GLUON = """
import bpscompress.mxnet, mxnet as mx
net = mx.gluon.nn.Dense(256, in_units=256)
net.initialize()
optimizer, optimizer_params = ("sgd", {"momentum": 0.9}) if is_sgd else ("adam", {})

def train():
    for _ in range(3):
        with mx.autograd.record():
            loss = net(mx.nd.random.normal(shape=(4, 256))).square().mean()
        loss.backward()
        trainer.step(4)
    mx.nd.waitall()
"""
SET_UP = {"pytorch": TORCH, "ddp": TORCH, "keras": KERAS, "gluon": GLUON}
REPORT = """
print("used", *(each.compression for each in bps.stats().tensors.values() if each.sent_bytes))
bps.shutdown()
"""


@slow
@pytest.mark.parametrize(
    "framework", ["pytorch", "ddp", "keras", pytest.param("gluon", marks=needs_mxnet)]
)
def test_the_lines_train_with_the_codec_that_was_advised(jobs, framework):
    cases = [
        (True, snippets.for_gradients(framework, parse_spec("", "topk ef=vanilla"), True), "topk"),
        (False, snippets.for_gradients(framework, parse_spec("", "int4"), False), "bits=4"),
        (False, snippets.for_local_steps(framework, 1), "chunked"),
        (False, snippets.for_local_steps(framework, "auto"), "chunked"),
    ]
    script = f"framework = {json.dumps(framework)}\n"
    for is_sgd, lines, _ in cases:
        pasted = "\n".join(lines)
        pasted = pasted if snippets.LOOP in pasted else f"{pasted}\n{snippets.LOOP}"
        pasted = pasted.replace(snippets.LOOP, "train()")
        script += f"is_sgd = {is_sgd}{SET_UP[framework]}{pasted}{REPORT}"
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "RANK": 0, "WORLD_SIZE": 1}
    variables = place | {"GLOO_SOCKET_IFNAME": "lo"} if framework == "ddp" else {}

    done = jobs.call([sys.executable, "-c", script], **variables)

    assert done.returncode == 0, done.stderr
    used = [line for line in done.stdout.splitlines() if line.startswith("used")]
    for line, (*_, codec) in zip(used, cases, strict=True):
        assert codec in line
