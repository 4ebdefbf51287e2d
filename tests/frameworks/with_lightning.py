import os
import signal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from bpscompress.lightning import CompressedStrategy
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


class ListLogger(Logger):
    name, version = "list", 0

    def __init__(self, logs):
        self.logs = logs

    def log_metrics(self, metrics, step=None):
        self.logs.append(metrics)

    def log_hyperparams(self, params):
        pass


class Module(LightningModule):
    def __init__(self, run, seen):
        super().__init__()
        self.run, self.model = run, model_for(run, seen)

    def training_step(self, batch):
        self.log("loss", loss := self.model(**batch).loss)
        return loss

    def validation_step(self, batch):
        self.log("held_out", self.model(**batch).loss, sync_dist=True)
        self.log("own", float(self.global_step if rank() else -self.global_step))

    def on_train_batch_end(self, *_):
        if self.run.after_step and self.run.after_step(self.global_step):
            self.trainer.should_stop = True

    def on_validation_end(self):
        if self.run.after_evaluation and self.run.after_evaluation(self.global_step):
            self.trainer.should_stop = True

    def configure_optimizers(self):
        optimizer = optimizer_for(self.run, self.model)
        return [optimizer], [{"scheduler": scheduler_for(optimizer), "interval": "step"}]


def trainer_for(run, seen, callbacks=(), **more):
    saver = ModelCheckpoint(run.folder, "{step}", save_top_k=-1)
    options = {
        "accelerator": "cpu",
        "devices": os.environ.get("TEST_DEVICES", "auto"),
        "strategy": DDPStrategy() if run.method is None else CompressedStrategy(**run.method),
        "max_epochs": run.steps // STEPS_IN_EPOCH,  # under max_steps, a resume shuffles anew
        "accumulate_grad_batches": run.accumulate,
        "gradient_clip_val": 1.0,
        "limit_val_batches": int(run.saves),
        "num_sanity_val_steps": 0,
        "callbacks": [saver] * run.saves + [*callbacks],
        "logger": ListLogger(seen.logs) if run.logs else False,
        "log_every_n_steps": 4,
        "enable_checkpointing": run.saves,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    if run.precision == "fp16":
        options["plugins"] = MixedPrecision("16-mixed", "cpu", scaler())
    elif run.precision:
        options["precision"] = "bf16-mixed"
    if run.method is None and "DMLC_ROLE" in os.environ:  # it must be told of the other workers
        options["strategy"] = DDPStrategy(
            cluster_environment=CompressedStrategy().cluster_environment
        )
        options["devices"] = int(os.environ["BYTEPS_LOCAL_SIZE"])
    return Trainer(**options | more)


def loaders(run):
    return DataLoader(training_rows(run), BATCH), DataLoader(rows(4), BATCH)


def fit(run):
    trainer, module = trainer_for(run, seen := Seen()), Module(run, seen)
    trainer.fit(module, *loaders(run), ckpt_path=run.resume, weights_only=True)
    seen.weights, seen.checkpoint = flat(module), run.folder / "step=4.ckpt"
    if run.precision == "fp16":
        seen.scale = trainer.precision_plugin.scaler.get_scale()
    if rank() == 0 and seen.checkpoint.exists():
        seen.saved = flat_from(run, torch.load(seen.checkpoint)["state_dict"], "model.")
    return seen


class TwoOptimizers(Module):
    def __init__(self, run, seen):
        super().__init__(run, seen)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.model(**batch).loss)
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        first, *rest = self.parameters()
        return torch.optim.AdamW([first], 0.01), torch.optim.Adam(rest, 0.01)


def manual(fit, folder):
    """With two optimizers. Then it validates, and fits again with the same Trainer."""
    found = []
    for method in {}, {"compression_params": "int4"}:
        run, seen = Run(folder, method, seed=rank(), steps=8), Seen()
        trainer = trainer_for(run, seen, gradient_clip_val=None, limit_val_batches=1)
        trainer.fit(module := TwoOptimizers(run, seen), *loaders(run))
        trainer.validate(module, loaders(run)[1], verbose=False)
        trainer.save_checkpoint(folder / "model.ckpt")
        saved = flat_from(run, torch.load(folder / "model.ckpt")["state_dict"], "model.")
        first, trainer.fit_loop.max_epochs = flat(module), 4
        trainer.fit(module, *loaders(run))
        found.append((first, saved, flat(module)))
    return found


def callbacks(fit, folder):
    """Only rank 1's metric gets worse."""
    run, seen = Run(folder, {}, steps=16, saves=True), Seen()
    trainer = trainer_for(run, seen, [EarlyStopping("own", patience=1)])
    trainer.fit(module := Module(run, seen), *loaders(run))
    return trainer.global_step, float(trainer.callback_metrics["held_out"]), flat(module)


def sigterm(fit, folder):
    """Only rank 1 gets it. The step at which the workers stop and save, if they do."""

    def signal_once(step):
        if step == 1 and rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    run, seen = Run(folder, {}, after_step=signal_once), Seen()
    saver = ModelCheckpoint(folder, "stopped", save_on_exception=True)
    trainer = trainer_for(run, seen, [saver], enable_checkpointing=True)
    try:
        trainer.fit(Module(run, seen), *loaders(run))
    except SystemExit:
        saved = torch.load(folder / "stopped.ckpt")
        return (
            trainer.global_step,
            saved["global_step"],
            "bpscompress.state" in saved["bpscompress"],
        )


def refusals(fit, folder):
    return messages_of(
        lambda: CompressedStrategy(ddp_comm_hook=print),
        lambda: CompressedStrategy("int5x"),
        lambda: trainer_for(Run(folder, {}), Seen(), devices=3),
    )
