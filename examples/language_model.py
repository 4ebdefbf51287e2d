"""Trains a small transformer under AdamW, with whole gradients and then with local steps.

    bpscompress run -n 2 -- python examples/language_model.py

It needs only `pip install ".[torch]"`, and takes about a minute on two cores. The text is the
source of Python's standard library, unless --text names a file.
"""

import argparse
import sysconfig
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import nn

import bpscompress.torch as bps

WIDTH, CONTEXT, BATCH = 64, 32, 16


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(128, WIDTH), nn.Linear(WIDTH, 128)
        self.position = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        x = self.embedding(rows[:, :-1]) + self.position
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).transpose(1, 2), rows[:, 1:])


def train(rows: torch.Tensor, steps: int, way: str) -> str:
    """Every way gets the same first weights and the same batches."""
    torch.manual_seed(0)
    model, held_out, rows = Transformer(), rows[:1000], rows[1000:]
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    if way == "whole gradients":
        optimizer = bps.DistributedOptimizer(optimizer)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.01, steps, pct_start=0.05, final_div_factor=1, cycle_momentum=False
    )
    torch.manual_seed(1 + bps.rank())
    with bps.LocalSteps(model, optimizer) if way == "local steps" else nullcontext():
        for _ in range(steps):
            model(rows[torch.randint(len(rows), (BATCH,))]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    loss, sent = model(held_out).item(), bps.stats().sent_bytes
    return f"{way:16} held-out loss {loss:.3f}, {sent / 1e6:6.1f} MB sent"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()

    files = [args.text] if args.text else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b" ".join(word for file in files for word in file.read_bytes().split())
    if len(text) < 100_000:
        parser.error(f"the text has {len(text):,} characters; it needs at least 100,000")
    characters = torch.frombuffer(bytearray(text), dtype=torch.uint8).clamp(max=127).long()
    rows = characters.unfold(0, CONTEXT + 1, CONTEXT + 1)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]

    for way in ("whole gradients", "local steps"):
        bps.init()
        line = train(rows, args.steps, way)
        if bps.rank() == 0:
            print(line, flush=True)
        bps.shutdown()  # so that the next run's bytes count from zero


if __name__ == "__main__":
    main()
