"""Fine-tunes distilgpt2 under Lightning, which starts two workers itself unless a launcher has.

    python examples/lightning_module.py
    bpscompress run -n 2 -- python examples/lightning_module.py

Install what it needs with `pip install ".[lightning]" transformers`.
"""

import help_topics
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

from bpscompress.lightning import CompressedStrategy


class LanguageModel(LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        self.log("loss", loss := self.model(**batch).loss)
        return loss

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        self.log("held_out_loss", self.model(**batch).loss, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)


def main() -> None:
    options = help_topics.options(__doc__)
    loader, held_out = (DataLoader(rows, 2) for rows in help_topics.load(options.model))
    module = LanguageModel(options.model)
    trainer = Trainer(
        strategy=CompressedStrategy(),
        accelerator="gpu" if torch.cuda.device_count() > 1 else "cpu",
        devices=2,
        max_steps=options.steps,
        gradient_clip_val=1.0,
        logger=CSVLogger(options.output),
        log_every_n_steps=4,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )

    (before,) = trainer.validate(module, held_out, verbose=False)
    trainer.fit(module, loader)
    (after,) = trainer.validate(module, held_out, verbose=False)
    if trainer.is_global_zero:
        module.model.save_pretrained(options.output)
        print(f"held-out loss {before['held_out_loss']:.3f} to {after['held_out_loss']:.3f}")


if __name__ == "__main__":
    main()
