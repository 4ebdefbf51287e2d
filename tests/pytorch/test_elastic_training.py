"""PyTorch's scripts in a job whose workers come and go."""

import json
import signal
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import bpscompress.torch as bps
from jobs import BPSCOMPRESS, slow, wait_until
from sites import events_in, latest, send, wait_for_steps

PRELUDE = """
import hashlib, json, os, time, torch
import bpscompress.torch as bps

bps.init()
seat = bps.rank()
torch.manual_seed(os.getpid())
model = torch.nn.Sequential(
    torch.nn.Linear(8, 2100), torch.nn.BatchNorm1d(2100), torch.nn.Linear(2100, 1).bfloat16()
)
model[2].requires_grad_(False)

def backward():
    time.sleep(0.01)
    model[2](model[:2](torch.randn(4, 8)).bfloat16()).float().square().mean().backward()

def say(event, step, **more):
    bits = b"".join(p.detach().view(torch.uint8).numpy().tobytes() for p in model.parameters())
    own = {"event": event, "step": step, "seat": seat, "pid": os.getpid(), "rank": bps.rank()}
    own |= {"size": bps.size(), "agreed": hashlib.sha256(bits).hexdigest()[:12]}
    print(json.dumps(own | more), flush=True)
"""

LOCAL_STEPS = """
adamw = torch.optim.AdamW(model[0].parameters(), 0.01)
optimizers = adamw, torch.optim.SGD(model[1].parameters(), 0.01)
bps.broadcast_parameters(model.state_dict())
with bps.LocalSteps(model, optimizers, every=2) as sync:
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizers[0], lambda step: 1 / (1 + step))
    if os.path.exists("stale.pt"):
        model.load_state_dict(torch.load("stale.pt"))
    while not os.path.exists("stop"):
        model.zero_grad()
        backward()
        for each in (*optimizers, scheduler):
            each.step()
        with sync.agreed():
            adam = optimizers[0].state[model[0].weight]["step"].item()
            say("step", sync.step, lr=scheduler.get_last_lr()[0], adam=adam)
            if sync.step == 2 and seat == 1:
                torch.save(model.state_dict(), "stale.pt")
say("end", sync.step)
"""

GRADIENTS = """
import sys
kind, params = sys.argv[1:]
trained = [p for p in model.parameters() if p.requires_grad]
plain = torch.optim.Adam(trained, 0.01) if kind == "Adam" else torch.optim.SGD(trained, 0.01, 0.9)
optimizer = bps.DistributedOptimizer(plain, compression_params=params)
bps.broadcast_optimizer_state(optimizer)

@bps.elastic.run
def train(state, greeting):
    while not bps.allreduce(torch.tensor(float(os.path.exists("stop")))):
        optimizer.zero_grad()
        backward()
        optimizer.step()
        state.step += 1
        say("step", state.step, sizes=sizes[-1:])
        state.commit()
    return greeting

sizes, state = [], bps.elastic.TorchState(model, optimizer, step=0)
state.register_reset_callbacks([lambda: sizes.append(bps.size())])
assert train(state, greeting="hello") == "hello"
say("end", state.step)
"""


def start(site, script, *arguments):
    """Returns three workers, and a way to start more."""
    (path := site.cluster.jobs.folder / "script.py").write_text(PRELUDE + script)
    site.cluster.variables |= {"OMP_NUM_THREADS": 1, "BPSCOMPRESS_PEER_TIMEOUT": 1000}
    site.serve(3, "--min-workers", 2)

    def another():
        return site.join([sys.executable, str(path), *arguments])

    workers = [another() for _ in range(3)]
    wait_for_steps(workers, 3)
    return sorted(workers, key=lambda each: latest(each)["seat"]), another


def assert_equal_at_each_step(workers):
    seen = {}
    for event in (event for each in workers for event in events_in(each.output, "step")):
        assert seen.setdefault(event["step"], event["agreed"]) == event["agreed"], event


def test_a_newcomer_gets_the_model_the_optimizer_and_the_schedule_with_no_change_to_the_script(
    site,
):
    (first, *others), another = start(site, LOCAL_STEPS)
    send(first)
    wait_for_steps(others, 2)
    step, newcomer = latest(others[0])["step"], another()
    wait_for_steps([newcomer], 3, more=6)
    site.finish([newcomer, *others])
    assert_equal_at_each_step([first, newcomer, *others])
    for event in events_in(newcomer.output, "step"):
        assert event["lr"] == pytest.approx(0.01 / (1 + event["step"]))
        assert event["step"] >= event["adam"] > step
    assert "differ" not in newcomer.output


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("SGD", "randomk k=10% momentum=nesterov"),
        slow("pytorch", "Adam", "onebit"),
        slow("pytorch", "Adam", "powersgd rank=2"),
    ],
)
def test_gradients_are_exchanged_through_a_kill_a_warning_and_a_restart(site, kind, params):
    (first, *others), another = start(site, GRADIENTS, kind, params)
    send(first)
    wait_for_steps(others, 2)
    newcomer = another()
    wait_for_steps([newcomer, *others], 3)
    assert latest(newcomer)["sizes"] == latest(others[0])["sizes"] == [3]
    others[1].send_signal(signal.SIGTERM)
    assert (others[1].wait(60), "handed in" in others[1].output) == (0, True)
    wait_for_steps(left := [newcomer, others[0]], 2)
    assert_equal_at_each_step([first, newcomer, *others])
    steps = [each["step"] for each in events_in(others[0].output, "step")]
    assert steps == list(range(1, len(steps) + 1))  # nothing was redone

    site.server.kill()
    wait_until(lambda: all("waiting for the scheduler" in each.output for each in left))
    step = latest(newcomer)["step"]
    site.serve(3, "--min-workers", 2)
    wait_for_steps(left, 2)
    assert site.finish(left)["step"] > step
    steps = [each["step"] for each in events_in(newcomer.output, "step")]
    assert set(np.diff(steps)) <= {0, 1, 2}


@pytest.mark.parametrize("params", ["topk k=1", slow("pytorch", "topk k=1 exchange=updates")])
def test_the_residual_of_a_worker_that_is_warned_reaches_the_weights(jobs, params):
    script = f"""
import os, signal, torch
import bpscompress.torch as bps

bps.init()
seat, model = bps.rank(), torch.nn.Linear(20, 1, bias=False)
torch.nn.init.zeros_(model.weight)
plain = torch.optim.SGD(model.parameters(), 1.0)
optimizer = bps.DistributedOptimizer(plain, compression_params="{params} min_bytes=0")

@bps.elastic.run
def train(state):
    while state.step < 80:
        optimizer.zero_grad()
        model(torch.linspace(3, 6, 20) * (seat == 0 and state.step == 0)).backward()
        optimizer.step()
        state.step += 1
        if seat == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        state.commit()

train(bps.elastic.TorchState(model, optimizer, step=0))
print(model.weight[0].tolist())
"""
    run = [BPSCOMPRESS, "run", "-n", "3", "--min-workers", "2", "--"]
    done = jobs.call([*run, sys.executable, "-c", script])
    assert done.returncode == 0, done.stderr
    first, second = (json.loads(line[4:]) for line in done.stdout.splitlines())
    assert first == second
    assert_allclose(first, -np.linspace(1, 2, 20), atol=0.02)


@pytest.mark.xdist_group("torch")
def test_in_a_job_of_fixed_size_all_start_from_rank_0_and_can_go_back(two):
    def work():

        torch.manual_seed(bps.rank())
        model = torch.nn.Linear(3, 3)
        optimizer = bps.DistributedOptimizer(torch.optim.Adam(model.parameters()))
        sampler = bps.elastic.ElasticSampler(range(21))
        state = bps.elastic.TorchState(model, optimizer, sampler=sampler, epoch=5 + bps.rank())

        @bps.elastic.run
        def train(state):
            sampler.set_epoch(state.epoch)
            whole, before = list(sampler), model.weight.tolist()
            for batch in range(3):
                model(torch.ones(3)).sum().backward()
                optimizer.step()
                sampler.record_batch(batch, 2)
                if batch == 1:
                    state.commit()
                    committed = model.weight.tolist()
            state.epoch += 1
            state.restore()
            assert (state.epoch, model.weight.tolist()) == (5, committed)
            assert optimizer.state[model.weight]["step"] == 2
            sampler.set_epoch(state.epoch)
            assert (list(sampler)[:6], len(sampler)) == (whole[4:10], 7)  # the last may be padding
            sampler.set_epoch(6)
            assert (len(sampler), list(sampler) == whole) == (11, False)
            return before, whole

        return train(state)

    (before, first), (same, second) = two.run(work, 2)
    assert before == same
    assert ({*first, *second}, len(first), len(second)) == (set(range(21)), 11, 11)
