import shutil
from contextlib import suppress
from unittest import mock

from safetensors.torch import load_file
from transformers import (
    EarlyStoppingCallback,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import bpscompress.transformers
from tiny import (
    BATCH,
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


class Watcher(TrainerCallback):
    def __init__(self, run, seen):
        self.run, self.seen = run, seen

    def on_step_end(self, args, state, control, **_):
        if self.run.after_step and self.run.after_step(state.global_step):
            control.should_training_stop = True

    def on_evaluate(self, args, state, control, **_):
        if self.run.after_evaluation and self.run.after_evaluation(state.global_step):
            control.should_training_stop = True

    def on_log(self, args, state, control, logs, **_):
        self.seen.logs.append(dict(logs))


def trainer_for(run, seen, compute_metrics=None, **more):
    strategy = "steps" if run.saves else "no"
    options = {
        "eval_strategy": strategy,
        "eval_steps": 4,
        "save_strategy": strategy,
        "save_steps": 4,
    }
    args = TrainingArguments(
        run.folder,
        use_cpu=True,
        max_steps=run.steps,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=run.accumulate,
        logging_strategy="steps" if run.logs else "no",
        logging_steps=4,
        bf16=run.precision == "bf16",
        fp16=run.precision == "fp16",
        disable_tqdm=True,
        report_to=[],
        **options | more,
    )
    optimizer = optimizer_for(run, model := model_for(run, seen))
    trainer = Trainer(
        model,
        args,
        train_dataset=training_rows(run),
        eval_dataset=rows(4),
        compute_metrics=compute_metrics,
        callbacks=[Watcher(run, seen)],
        optimizers=(optimizer, scheduler_for(optimizer)),
    )
    trainer.remove_callback(PrinterCallback)
    if run.precision == "fp16":
        trainer.accelerator.scaler, trainer.accelerator.native_amp = scaler(), True
    if run.method is not None:
        bpscompress.transformers.attach(trainer, **run.method)
    return trainer


def fit(run):
    trainer = trainer_for(run, seen := Seen())
    trainer.train(run.resume and str(run.resume))
    seen.weights, seen.checkpoint = flat(trainer.model), run.folder / "checkpoint-4"
    seen.scale = trainer.accelerator.scaler and trainer.accelerator.scaler.get_scale()
    if rank() == 0 and (file := seen.checkpoint / "model.safetensors").exists():
        seen.saved = flat_from(run, load_file(file))
    return seen


def best_model(fit, folder):
    """Each worker has a disk of its own, and a metric of its own. Rank 0's is best after step 4."""
    scores = iter([3.0, 2.0, 1.0, 0.0] if rank() == 0 else [1.0, 2.0, 3.0, 4.0])
    run = Run(folder / f"disk{rank()}", {"every": 3}, steps=16, saves=True)
    options = {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    trainer = trainer_for(
        run, seen := Seen(), lambda _: {"score": next(scores)}, save_total_limit=2, **options
    )
    trainer.add_callback(EarlyStoppingCallback(2))
    steps = trainer.train().global_step
    files = [path.relative_to(run.folder) for path in run.folder.glob("*/bpscompress.state")]
    return steps, sorted(map(str, files)), seen.evaluated[0], flat(trainer.model)


def own_disks(fit, folder):
    """Neither worker sees the other's folder. Trainer itself needs its own files on both."""

    def train(resumes):
        run = Run(folder / f"disk{rank()}", {"every": 3}, saves=True, seed=resumes, dropout=0.1)
        trainer = trainer_for(run, Seen())
        with mock.patch("bpscompress.checkpoint.files.find_parts", return_value=None):
            trainer.train(resumes)
        shutil.rmtree(run.folder / "checkpoint-8")
        if rank() == 0 and not resumes:
            skip = shutil.ignore_patterns("bpscompress.*")
            shutil.copytree(run.folder, folder / "disk1", ignore=skip, dirs_exist_ok=True)
        trainer.accelerator.wait_for_everyone()
        return flat(trainer.model), len([*run.folder.glob("*/bpscompress.*")])

    return train(False), train(True)


def twice(fit, folder):
    found = []
    for method in {}, {"compression_params": "int4"}:
        trainer = trainer_for(
            run := Run(folder, method, steps=4, logs=True, precision="bf16"), Seen()
        )
        trainer.evaluate()
        losses = [trainer.train().training_loss for _ in range(2)]
        trainer.save_model(folder / "model")
        trainer.accelerator.wait_for_everyone()
        saved = flat_from(run, load_file(folder / "model/model.safetensors"))
        trainer.accelerator.wait_for_everyone()
        found.append((losses, saved, flat(trainer.model), trainer.state.log_history))
    return found


def interrupted(fit, folder):
    def interrupt(step):
        if step == 5:
            raise KeyboardInterrupt

    trainer = trainer_for(Run(folder, {}, after_step=interrupt), Seen())
    with suppress(KeyboardInterrupt):
        trainer.train()
    return trainer.state.global_step, flat(trainer.model)


def refusals(fit, folder):
    def made(**changes):
        trainer = trainer_for(Run(folder, None), Seen())
        vars(trainer.args).update(changes)
        return trainer

    attach = bpscompress.transformers.attach
    attach(attached := made())
    (late := made()).is_in_train = True
    return messages_of(
        lambda: attach(attached),
        lambda: attach(late),
        lambda: attach(made(fsdp=True)),
        lambda: attach(made(), "int5x"),
        lambda: attach(made(), every=0),
        lambda: attach(made().model),
    )
