"""A tiny GPT-2, and the description of a run that each framework's driver carries out."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from bpscompress import ConfigError

BATCH, STEPS_IN_EPOCH = 2, 4


@dataclass
class Run:
    folder: Path
    method: dict | None  # the adapter's arguments, or None for the framework alone
    steps: int = 8
    optimizer: str = "AdamW"
    accumulate: int = 1
    precision: str | None = None  # with "fp16", rank 1's second pass overflows
    recomputes: bool = False
    lora: bool = False
    dropout: float = 0.0
    seed: int = 0  # of the first weights
    saves: bool = False  # it evaluates and saves after every fourth step
    resume: Path | None = None
    logs: bool = False
    after_step: object = None  # called with the step, and returns whether this worker would stop
    after_evaluation: object = None  # the same


@dataclass
class Seen:
    """What the model went through."""

    batches: list = field(default_factory=list)
    evaluated: list = field(default_factory=list)  # the weights in each pass of an evaluation
    logs: list = field(default_factory=list)
    weights: torch.Tensor | None = None  # at the end
    checkpoint: Path | None = None  # that of step 4
    saved: torch.Tensor | None = None  # the weights in it, on rank 0
    scale: float | None = None


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def rows(count):
    """Each counts upwards from a random token, so there is something to learn."""
    first = torch.randint(64, (count, 1), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": row} for row in (first + torch.arange(16)) % 64]


def training_rows(run):
    return rows(BATCH * STEPS_IN_EPOCH * run.accumulate * int(os.environ.get("TEST_WORKERS", 2)))


def flat(model):
    return torch.cat([each.detach().flatten() for each in model.parameters() if each.requires_grad])


def flat_from(run, state_dict, prefix=""):
    model = model_for(run, Seen())
    own = {key.removeprefix(prefix): value for key, value in state_dict.items()}
    assert not model.load_state_dict(own, strict=False).unexpected_keys
    return flat(model)


def model_for(run, seen):
    torch.manual_seed(run.seed)
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], run.dropout)
    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0, use_cache=False)
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # so that Trainer counts only the tokens that are predicted
    assert model.lm_head.weight is model.transformer.wte.weight
    model.register_buffer("statistics", torch.ones(64))  # which DDP would send in every step
    if run.recomputes:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def watch(embedding, inputs, output):
        if not embedding.training:
            seen.evaluated.append(flat(model))
            return
        seen.batches.append(inputs[0])

    def overflow(_, inputs, logits):
        if logits.requires_grad and len(seen.batches) == 2 and rank() == 1 and not run.resume:
            logits.register_hook(lambda gradient: gradient * torch.inf)

    model.transformer.wte.register_forward_hook(watch)
    if run.precision == "fp16":
        model.lm_head.register_forward_hook(overflow)
    if run.lora:
        from peft import LoraConfig, get_peft_model

        lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
        return get_peft_model(model, lora)
    return model


def optimizer_for(run, model):
    trained = [each for each in model.parameters() if each.requires_grad]
    if run.optimizer == "SGD":
        return torch.optim.SGD(trained, 0.1, momentum=0.9)
    return torch.optim.AdamW(trained, 0.01)


def scheduler_for(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)


def scaler():
    """The frameworks make one only for a GPU."""
    return torch.amp.GradScaler("cpu", init_scale=256.0)


def messages_of(*calls):
    """Those of the errors that the calls raise, or None for one that raises none."""
    messages = []
    for call in calls:
        try:
            call()
            messages.append(None)
        except ConfigError as error:
            messages.append(str(error))
    return messages
