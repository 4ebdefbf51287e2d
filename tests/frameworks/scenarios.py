"""What the workers do in the adapters' tests. Frameworks are slow to load, so one job runs many.

    python scenarios.py FRAMEWORK FOLDER SCENARIO...

Each scenario gets the framework's `fit` and a folder. Each rank's result goes into a file.
"""

import importlib
import pickle
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

import bpscompress.torch as bps
from tiny import Run, Seen, flat, model_for, optimizer_for, rank, scheduler_for

LOCAL, GRADIENTS = {"every": 3}, {"compression_params": "int4"}


def resumed(fit, run):
    """A run, and the rest of it from its checkpoint, on a model that started with other weights."""
    whole = fit(run := replace(run, saves=True))
    bps.barrier()
    other = {"folder": run.folder / "again", "seed": int(not run.lora)}
    return whole, fit(replace(run, resume=whole.checkpoint, **other))


def by_hand(run, batches):
    """The weights that are agreed on after step 4, and those at the end, with no framework."""
    optimizer = optimizer_for(run, model := model_for(run, Seen()))
    scheduler, batches = scheduler_for(optimizer), iter(batches)
    with bps.LocalSteps(model, optimizer, **run.method) as sync:
        while sync.step < run.steps:
            for batch in (next(batches) for _ in range(run.accumulate)):
                (model(batch, labels=batch).loss / run.accumulate).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if sync.step == 4:
                with sync.agreed():
                    agreed = flat(model)
    return agreed, flat(model)


def local_steps(fit, folder):
    method = LOCAL | {"compression_params": "none"}
    seen = fit(run := Run(folder, method, optimizer="SGD", accumulate=2, saves=True))
    return seen, *by_hand(run, seen.batches)


def no_codec(fit, folder):
    run = Run(folder, {"compression_params": "none"}, optimizer="SGD", accumulate=2, steps=4)
    return fit(replace(run, seed=rank())), fit(replace(run, method=None))


def defaults(fit, folder):
    return [fit(Run(folder, {}, optimizer=each, logs=True)) for each in ("AdamW", "SGD")]


def resume_local(fit, folder):
    return resumed(fit, Run(folder, LOCAL, dropout=DROPOUT))


def resume_gradients(fit, folder):
    return resumed(fit, Run(folder, GRADIENTS, dropout=DROPOUT))


def resume_updates(fit, folder):
    return resumed(fit, Run(folder, {"compression_params": "onebit"}))


def resume_momentum(fit, folder):
    method = {"compression_params": "topk k=5% momentum=nesterov"}
    return resumed(fit, Run(folder, method, optimizer="SGD", accumulate=2))


def resume_bf16(fit, folder):
    return resumed(fit, Run(folder, {}, precision="bf16", recomputes=True, accumulate=2))


def resume_fp16_local(fit, folder):
    return resumed(fit, Run(folder, LOCAL, precision="fp16"))


def resume_fp16_gradients(fit, folder):
    return resumed(fit, Run(folder, GRADIENTS, precision="fp16", recomputes=True))


def resume_lora_local(fit, folder):
    return resumed(fit, Run(folder, {}, lora=True, recomputes=True))


def resume_lora_gradients(fit, folder):
    return resumed(fit, Run(folder, GRADIENTS, lora=True))


def resume_without_us(fit, folder):
    plain = fit(run := Run(folder, None, saves=True, optimizer="SGD"))
    torch.distributed.barrier()
    run = replace(run, folder=folder / "again", resume=plain.checkpoint, seed=1)
    methods = {"compression_params": "none"}, LOCAL
    return plain, *(fit(replace(run, method=each, saves=False)) for each in methods)


def resume_otherwise(fit, folder):
    """With another codec, with the other method, and with the first method again."""
    run, found = Run(folder, GRADIENTS, saves=True), []
    checkpoint = fit(run).checkpoint
    for method in {"compression_params": "int8"}, LOCAL, GRADIENTS:
        found.append(fit(replace(run, method=method, saves=False, resume=checkpoint, seed=1)))
    return found


def resume_elsewhere(fit, folder):
    """From the checkpoints that a job of another size has left beside this one's folder."""
    found = []
    for name, method in ("resume_local", LOCAL), ("resume_gradients", GRADIENTS):
        whole, _ = pickle.loads((folder.parents[1] / f"first/{name}.0").read_bytes())
        run = Run(folder / name, method, resume=whole.checkpoint, seed=1, saves=True)
        found.append((whole, fit(run)))
    return found


def traffic(fit, folder):
    """After each step, how often the framework has used its process group."""
    group, calls, counts = type(torch.distributed.group.WORLD), [], []
    join = group._join
    with mock.patch.object(group, "_join", lambda self: calls.append(1) or join(self)):
        for method in LOCAL, None:
            fit(Run(folder, method, steps=4, after_step=lambda _: counts.append(len(calls))))
    return counts[:4], counts[4:]


def stopping(fit, folder):
    found = []
    for method in LOCAL, GRADIENTS:
        run = Run(folder, method, steps=12)
        found += [
            fit(replace(run, after_step=lambda step: step == 2)),
            fit(replace(run, after_step=lambda step: step == 2 and rank() == 1)),
            fit(replace(run, saves=True, after_evaluation=lambda _: rank() == 0)),
        ]
    return found


def fail_at(step):
    raise ZeroDivisionError(f"in step {step}")


def all_raise(fit, folder):
    """A script that catches the exception can go on from its checkpoint."""
    found = []
    for name, method in ("local", LOCAL), ("gradients", GRADIENTS):
        whole = fit(run := Run(folder / name, method, saves=True))
        try:
            fit(replace(run, saves=False, after_step=lambda step: step == 6 and fail_at(step)))
        except ZeroDivisionError:
            found.append((whole, fit(replace(run, saves=False, resume=whole.checkpoint))))
    return found


def one_raises(fit, folder):
    """Rank 1 catches its exception and stays, so only the adapter can tell the other."""
    try:
        fit(Run(folder, LOCAL, steps=40, after_step=lambda step: fail_at(step) if rank() else None))
    except ZeroDivisionError:
        while not (folder / "heard").exists():
            time.sleep(0.1)
    except bps.JobError as error:
        (folder / "heard").write_text(str(error))


def plain(result):
    """So that the tests read it without loading a framework."""
    if isinstance(result, Seen):
        return SimpleNamespace(**{key: plain(value) for key, value in vars(result).items()})
    if isinstance(result, list | tuple):
        return [plain(each) for each in result]
    return result.numpy() if isinstance(result, torch.Tensor) else result


if __name__ == "__main__":
    framework, folder, *names = sys.argv[1:]
    driver = importlib.import_module(f"with_{framework}")
    DROPOUT = 0.1 * (framework != "lightning")  # which does not save its random state
    for name in names:
        scenario = globals().get(name) or getattr(driver, name)
        (own := Path(folder, name)).mkdir(exist_ok=True)
        result = scenario(driver.fit, own)
        Path(folder, f"{name}.{rank()}").write_bytes(pickle.dumps(plain(result)))
