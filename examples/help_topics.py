"""The text and the options that the examples for Transformers, Accelerate and Lightning share."""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

Rows = list[dict[str, torch.Tensor]]


def options(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--output", default="fine-tuned", help="the folder for the result")
    return parser.parse_args()


def load(model: str) -> tuple[Rows, Rows]:
    """Python's own help topics in rows of 64 tokens: those to train on, and 16 held-out ones."""
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))  # topics repeat some
    tokens = AutoTokenizer.from_pretrained(model)("\n\n".join(paragraphs), verbose=False).input_ids
    whole = torch.tensor(tokens).unfold(0, 64, 64)
    order = torch.randperm(len(whole), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in whole[order]]
    return rows[16:], rows[:16]
