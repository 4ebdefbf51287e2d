import copy

import torch
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState
from accelerate.tracking import GeneralTracker
from safetensors.torch import load_file
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.utils.data import DataLoader, default_collate

import bpscompress.accelerate
from tiny import (
    BATCH,
    STEPS_IN_EPOCH,
    Run,
    Seen,
    flat,
    flat_from,
    messages_of,
    model_for,
    optimizer_for,
    rank,
    rows,
    scaler,
    scheduler_for,
    training_rows,
)


class Tracker(GeneralTracker):
    name, requires_logging_directory, tracker = "list", False, None

    def __init__(self, logs):
        self.logs = logs

    def log(self, values, step=None):
        self.logs.append(values)


def prepared(run, seen):
    AcceleratorState._reset_state(reset_partial_state=True)  # for another precision
    accelerator = Accelerator(
        cpu=True,
        mixed_precision=run.precision or "no",
        gradient_accumulation_steps=run.accumulate,
        log_with=Tracker(seen.logs),
    )
    accelerator.init_trackers("test")
    accelerator.state.destroy_process_group = lambda: None  # further runs follow in this process
    if run.precision == "fp16":
        accelerator.scaler, accelerator.native_amp = scaler(), True
    optimizer = optimizer_for(run, model := model_for(run, seen))
    loader = DataLoader(training_rows(run), BATCH)
    return accelerator, *accelerator.prepare(model, optimizer, loader, scheduler_for(optimizer))


def fit(run):
    accelerator, model, optimizer, loader, scheduler = prepared(run, seen := Seen())
    if run.method is not None:
        bpscompress.accelerate.attach(accelerator, model, optimizer, **run.method)
    if run.resume:
        accelerator.load_state(run.resume)
    try:
        train(run, accelerator, model, optimizer, loader, scheduler)
    finally:
        accelerator.end_training()
    seen.weights, seen.checkpoint = flat(model), run.folder / "step4"
    seen.scale = accelerator.scaler and accelerator.scaler.get_scale()
    if rank() == 0 and run.saves and not run.lora and not run.resume:
        seen.saved = flat_from(run, load_file(seen.checkpoint / "model.safetensors"))
    return seen


def train(run, accelerator, model, optimizer, loader, scheduler):
    step, stops = 4 * bool(run.resume), False
    while step < run.steps and not stops:
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                step += 1
                if not accelerator.optimizer_step_was_skipped:
                    scheduler.scheduler.step()  # once, as under the other frameworks
                if stops := decide(accelerator, run.after_step, step):
                    break
        if run.logs:
            accelerator.log({"loss": loss.item()}, step)
        if run.saves and step % STEPS_IN_EPOCH == 0:
            model.eval()
            with torch.no_grad():
                model(**default_collate(rows(2)))
            model.train()
            accelerator.save_state(run.folder / f"step{step}")
            stops |= decide(accelerator, run.after_evaluation, step)


def decide(accelerator, wish, step):
    """Accelerate's way to stop on one worker's wish. A function that gives None only watches."""
    if wish is None or (stops := wish(step)) is None:
        return False
    if stops:
        accelerator.set_trigger()
    return accelerator.check_trigger()


def by_mode(fit, folder):
    """Rank 0 alone evaluates, saves and copies the model, in several ways, between the steps."""

    def run(meddles):
        accelerator, model, optimizer, loader, _ = prepared(Run(folder, {}), Seen())
        attachment = bpscompress.accelerate.attach(accelerator, model, optimizer)
        inner, found = accelerator.unwrap_model(model), []
        for batch in loader:
            loss = model(**batch).loss
            if meddles:  # as for a teacher's targets, where the weights must stay
                with torch.no_grad():
                    model.eval()(**batch)
                model.train()
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            if meddles:
                with attachment.agreed():
                    agreed = flat(inner)
                own = flat(copy.deepcopy(inner).eval())
                inner.save_pretrained(folder)
                saved = flat_from(Run(folder, None), load_file(folder / "model.safetensors"))
                found = [own, agreed, saved, flat(inner.eval())]  # the next pass takes them back
        attachment.finish()
        return flat(model), found

    return run(rank() == 0), run(False)


def refusals(fit, folder):
    def attach(change=lambda *_: None, plain=False, **method):
        accelerator, model, optimizer, *_ = prepared(Run(folder, None), Seen())
        model = model.module if plain else model
        change(accelerator, model, optimizer)
        bpscompress.accelerate.attach(accelerator, model, optimizer, **method)

    def first(accelerator, model, optimizer):
        bpscompress.accelerate.attach(accelerator, model, optimizer).finish()

    def deepspeed(accelerator, model, optimizer):
        accelerator.state.distributed_type = DistributedType.DEEPSPEED

    def hook(accelerator, model, optimizer):
        model.register_comm_hook(None, fp16_compress_hook)

    return messages_of(
        lambda: attach(first),
        lambda: attach(deepspeed),
        lambda: attach(hook, compression_params="int4"),
        lambda: attach(plain=True, compression_params="int4"),
        lambda: attach(every=1 + rank()),
    )
