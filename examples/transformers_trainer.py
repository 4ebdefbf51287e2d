"""Fine-tunes distilgpt2 under Hugging Face's Trainer.

    bpscompress run -n 2 -- python examples/transformers_trainer.py
    torchrun --nproc-per-node 2 examples/transformers_trainer.py

Install what it needs with `pip install ".[transformers]"`.
"""

import help_topics
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import bpscompress.transformers


def main() -> None:
    options = help_topics.options(__doc__)
    rows, held_out = help_topics.load(options.model)
    args = TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        learning_rate=1e-4,
        logging_steps=4,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    )
    model = AutoModelForCausalLM.from_pretrained(options.model)
    trainer = Trainer(model, args, train_dataset=rows, eval_dataset=held_out)
    bpscompress.transformers.attach(trainer)

    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    trainer.accelerator.print(f"held-out loss {before:.3f} to {after:.3f}")


if __name__ == "__main__":
    main()
