"""Fine-tunes distilgpt2 in a loop of its own, under Hugging Face's Accelerate.

    bpscompress run -n 2 -- python examples/accelerate_loop.py
    torchrun --nproc-per-node 2 examples/accelerate_loop.py

Install what it needs with `pip install ".[transformers]"`.
"""

from itertools import chain, islice, repeat

import help_topics
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

import bpscompress.accelerate


def held_out_loss(accelerator: Accelerator, model: torch.nn.Module, loader: DataLoader) -> float:
    model.eval()  # which gives it the weights that the workers agree on
    with torch.no_grad():
        losses = torch.stack([model(**batch).loss for batch in loader])
    model.train()
    return accelerator.gather(losses).mean().item()


def main() -> None:
    options = help_topics.options(__doc__)
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    model = AutoModelForCausalLM.from_pretrained(options.model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    loaders = (DataLoader(rows, 2) for rows in help_topics.load(options.model))
    model, optimizer, loader, held_out = accelerator.prepare(model, optimizer, *loaders)
    attachment = bpscompress.accelerate.attach(accelerator, model, optimizer)

    before = held_out_loss(accelerator, model, held_out)
    for batch in islice(chain.from_iterable(repeat(loader)), options.steps):
        accelerator.backward(model(**batch).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    attachment.finish()  # so that the result has the changes that were still on their way
    after = held_out_loss(accelerator, model, held_out)
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(options.output)
        print(f"held-out loss {before:.3f} to {after:.3f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
