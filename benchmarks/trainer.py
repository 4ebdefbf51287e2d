"""Fine-tunes distilgpt2 under Hugging Face's Trainer over a slow link, with and without attach().

    python benchmarks/trainer.py

Each worker is a process on a host of its own, and there are no servers, as under torchrun. Plain
DDP takes long over such a link. So its time and its bytes come from a few steps there, and its loss
from as many steps as the others take, on a link that is not slowed.
"""

import argparse
import os
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from bpscompress.bench.cluster import calling, cluster, report, supervise
from bpscompress.bench.steps import Meter
from bpscompress.bench.units import link, link_text
from bpscompress.settings import JOB_FOLDER

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

METHODS = {"plain DDP": None, "attach()": {}, 'attach("int4")': {"compression_params": "int4"}}


def work(args: argparse.Namespace, method: str, steps: int, interface: str) -> None:
    import help_topics
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    from bpscompress.transformers import attach

    meter, marks = Meter(interface), []

    def mark(*_: object, **__: object) -> None:
        marks.append((time.perf_counter(), meter.read()))

    watcher = TrainerCallback()
    watcher.on_step_end = mark
    rows, held_out = help_topics.load(args.model)
    arguments = TrainingArguments(
        f"{os.environ[JOB_FOLDER]}/output",
        max_steps=steps,
        per_device_train_batch_size=args.batch,
        learning_rate=args.lr,
        logging_strategy="no",
        save_strategy="no",
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        use_cpu=True,
    )

    def new_trainer() -> Trainer:
        model = AutoModelForCausalLM.from_pretrained(args.model)
        return Trainer(model, arguments, None, rows, held_out, callbacks=[watcher])

    # A plain Trainer that has evaluated would build no DDP, and each worker would train alone.
    before, trainer = new_trainer().evaluate()["eval_loss"], new_trainer()
    if METHODS[method] is not None:
        attach(trainer, **METHODS[method])
    mark()
    trainer.train()
    mark()
    after = trainer.evaluate()["eval_loss"]
    if trainer.is_world_process_zero():
        of_steps = marks[1:-1]  # so the first step is left out, with all that starting takes
        report(
            step=statistics.mean(b[0] - a[0] for a, b in pairwise(of_steps)),
            step_bytes=(of_steps[-1][1] - of_steps[0][1]) / (steps - 1),
            start=marks[1][0] - marks[0][0],
            end=marks[-1][0] - marks[-2][0],
            before=before,
            after=after,
        )
    trainer.accelerator.wait_for_everyone()


def measure(args: argparse.Namespace, method: str, steps: int, speed: float | None) -> Any:
    records: list[Any] = []
    with cluster(speed, args.workers, 0) as hosts:
        command = calling(work, args, method, steps, hosts.workers[0].interface)
        offline = {"HF_HUB_OFFLINE": "1"}  # these hosts reach only each other
        supervise(hosts.as_ranks(command, offline), records.append)
    return records[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--link", type=link, default="100mbit")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--ddp-steps", type=int, default=3, help="those on the slow link")
    parser.add_argument("--batch", type=int, default=2, help="rows of 64 tokens, on each worker")
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()
    if min(args.steps, args.ddp_steps) < 2:
        parser.error("the first step is not timed, so each run needs at least 2")
    if not Path(args.model).is_dir():
        from huggingface_hub import snapshot_download

        args.model = snapshot_download(
            args.model, allow_patterns=["*.json", "*.txt", "*.safetensors"]
        )
    os.environ.setdefault("BPSCOMPRESS_TIMEOUT", "7200")
    os.environ.setdefault("OMP_NUM_THREADS", "1")

    print(f"{args.workers} workers on {link_text(args.link)}, {args.steps} steps")
    print(
        f"{'':16}{'s a step':>10}{'MB a step':>11}{'s to start':>12}{'s to end':>10}  held-out loss"
    )
    for method, options in METHODS.items():
        timed = measure(args, method, args.ddp_steps if options is None else args.steps, args.link)
        whole = measure(args, method, args.steps, None) if options is None else timed
        print(
            f"{method:16}{timed['step']:10.2f}{timed['step_bytes'] / 1e6:11.2f}"
            f"{timed['start']:12.1f}{timed['end']:10.1f}"
            f"  {whole['before']:.3f} to {whole['after']:.3f}",
            flush=True,
        )
    print(
        "The bytes are those that worker 0 sent. The start includes the first step. Plain DDP was "
        f"timed over {args.ddp_steps} steps, and its loss is from a link that was not slowed."
    )


if __name__ == "__main__":
    main()
