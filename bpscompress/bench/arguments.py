"""The command lines of `bench` and `advise`. What they need is imported only when they run."""

import importlib
import io
import sys
from argparse import ArgumentParser, Namespace, _SubParsersAction
from functools import partial
from pathlib import Path

from . import units
from .presets import FASHION_MNIST, INPUTS, OPTIMIZERS, PEERS, PRESETS, WAYS

_MODEL = (
    "resnet50, gpt2, llama-1b, a PyTorch model as file.py:name or package.module:name, "
    "a saved state dict, a .safetensors file, a .json of shapes such as "
    '{"fc": [1000, 2048]}, or a .npy or .npz of gradients'
)
_LINK = "bits a second for each host, such as 1gbit or 100mbit"
_DATA = f"Fashion-MNIST's folder; {FASHION_MNIST}"

_add_list = partial(ArgumentParser.add_argument, nargs="+", action="extend")


def add_commands(commands: "_SubParsersAction[ArgumentParser]") -> None:
    bench = commands.add_parser("bench", help="measure what compression saves and costs")
    benchmarks = bench.add_subparsers(dest="module", required=True, metavar="BENCHMARK")
    for name, add, purpose in [
        ("kernels", _kernels, "each codec's speed, beside a += b, plain NumPy and torch.topk"),
        ("ratios", _ratios, "each codec's payload bytes and error, on real gradients"),
        ("exchange", _exchange, "the time to average one step's gradients, beside other systems"),
        ("train", _train, "accuracy on Fashion-MNIST, against bytes and against time"),
    ]:
        parser = benchmarks.add_parser(name, help=purpose, description=f"Measures {purpose}.")
        parser.set_defaults(run=_run)
        add(parser)
        _common(parser)
        parser.add_argument("--plot", metavar="FILE", help="draw a .png, .svg or .pdf")
    advise = commands.add_parser(
        "advise",
        help="predict the step time of each codec and of local steps, and recommend settings",
        description="Predicts the step time of each codec, of local steps and of accumulation, "
        "from speeds that it measures on this host.",
    )
    advise.set_defaults(run=_run, module="advise", plot=None)
    _advise(advise)
    _common(advise)


def _run(args: Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a tensor's name may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    return int(importlib.import_module(f"{__package__}.{args.module}").run(args))


def _common(parser: ArgumentParser) -> None:
    presets = ", ".join(PRESETS).replace("%", "%%")
    codec = f"settings such as 'topk k=2%% ef=vanilla', or one of {presets}; may be repeated"
    json = "write the results as JSON: to FILE, or to standard output"
    parser.add_argument("--codec", action="append", help=codec)
    parser.add_argument("--json", nargs="?", const="-", metavar="FILE", help=json)


def _kernels(parser: ArgumentParser) -> None:
    parser.epilog = (
        "The first size, thread count and input make the base case. Each further one is measured "
        "with the other two as in the base case."
    )
    _add_list(parser, "--size", type=units.elements, help="elements; default: 25.6M 2.56M 65536")
    _add_list(parser, "--threads", type=units.count, help="default: 1, then up to 4")
    _add_list(parser, "--input", choices=INPUTS, help="default: all")
    parser.add_argument("--rounds", type=units.count, default=15, help="default: 15")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="cuda needs PyTorch or CuPy"
    )


def _ratios(parser: ArgumentParser) -> None:
    source = "a .npy or .npz; default: a network's, from a short training on real images"
    parser.add_argument("gradients", nargs="?", type=Path, help=source)
    parser.add_argument("--all", action="store_true", help="list every tensor, not the largest")
    parser.add_argument("--data", type=Path, help=_DATA)


def _exchange(parser: ArgumentParser) -> None:
    parser.epilog = (
        "As a worker's command, under any launcher, it measures that job. "
        "There, give --json a file, since launchers tag each line of output. Otherwise it "
        "starts jobs of its own, whose processes share this machine's cores."
    )
    parser.add_argument("--model", default="resnet50", help=f"{_MODEL}; default: resnet50")
    parser.add_argument("--link", type=units.link, help=f"{_LINK}; default: loopback")
    parser.add_argument("-n", "--workers", type=units.count, help="default: 2")
    _servers(parser)
    peers = [*PEERS, "none"]
    _add_list(parser, "--peers", nargs="*", choices=peers, help="default: all that are installed")
    ways = "the core's call (the default), PyTorch's optimizer, DDP's hook or Keras's optimizer"
    _add_list(parser, "--via", choices=WAYS, help=ways)
    parser.add_argument(
        "--backend", choices=["ps", "torch"], help="servers, or torch.distributed; default: ps"
    )
    parser.add_argument("--steps", type=units.count, default=10, help="default: 10")
    launches = (
        "how often to start each system, in turns; default: once, and on a fast link Gloo 5 times"
    )
    parser.add_argument("--launches", type=units.count, help=launches)


def _train(parser: ArgumentParser) -> None:
    _add_list(parser, "--optimizer", type=str.lower, choices=OPTIMIZERS, help="default: both")
    parser.add_argument("--seeds", type=units.count, default=3, help="how many; default: 3")
    parser.add_argument("--epochs", type=units.count, default=5, help="default: 5")
    parser.add_argument("--link", type=units.link, help=f"{_LINK}; default: loopback")
    parser.add_argument("-n", "--workers", type=units.count, default=4, help="default: 4")
    parser.add_argument("--data", type=Path, help=_DATA)


def _advise(parser: ArgumentParser) -> None:
    require = partial(parser.add_argument, required=True)
    require("--model", help=_MODEL)
    require("--link", type=units.link, help=f"{_LINK}, or loopback")
    workers = "one on each host. Several counts give a table of how many servers each needs"
    _add_list(parser, "-n", "--workers", required=True, type=units.count, help=workers)
    compute = "a step's time without any exchange, such as 200ms"
    require("--compute", type=units.seconds, help=compute)
    require(
        "--optimizer",
        type=str.lower,
        choices=("sgd", "nag", "plain-sgd", "adam", "adamw", "other"),
        help="sgd and nag have momentum, and plain-sgd has none",
    )
    _servers(parser)
    trip = "the link's latency there and back, such as 50ms; default: 0"
    parser.add_argument("--round-trip", type=units.seconds, default=0.0, help=trip)
    parser.add_argument(
        "--framework",
        type=str.lower,
        choices=("pytorch", "ddp", "keras", "gluon", "numpy"),
        default="pytorch",
        help="which lines to print for pasting; default: pytorch",
    )


def _servers(parser: ArgumentParser) -> None:
    parser.add_argument("-s", "--servers", type=units.count, help="default: 1")
    colocate = "servers share the workers' hosts; by default there is then one on each"
    parser.add_argument("--colocate", action="store_true", help=colocate)
    parser.add_argument(
        "--no-secret", action="store_true", help="no encryption, as with BPSCOMPRESS_INSECURE=1"
    )
