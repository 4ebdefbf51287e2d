"""`bench kernels`: each codec's speed, as a fraction of the speed of `a += b`."""

from argparse import Namespace
from functools import partial
from typing import NamedTuple

import numpy as np

from .._errors import ConfigError
from .._log import counted
from ..algorithms.local.recipe import CODEC
from ..compression.partition import Array
from ..settings import MAX_THREADS, read_compute
from . import cpu_kernels, plots
from .gpu_kernels import Gpu
from .presets import INPUTS, LOSSY, chosen_codecs
from .report import Report, require_memory
from .units import figure

_GPU_CODECS = (*LOSSY, "chunked ef=vanilla", f"{CODEC} ef=none")  # the last is local steps'
_SIZES = (25_600_000, 2_560_000, 65_536)
_GRADIENTS = 3  # they take turns, so that none is in the cache only for having just been used
_TITLE = "Speed as a fraction of that of a += b"
_CPU_COLUMNS = {
    "encode": "encode",
    "decode": "decode",
    "numpy_encode": "NumPy encode",
    "numpy_decode": "NumPy decode",
    "torch_topk": "torch.topk",
    "add_gb_per_s": "a += b, GB/s",
    "ratio": "payload ratio",
}
_GPU_COLUMNS = {
    "encode": "encode kernels",
    "decode": "decode kernels",
    "compress": "compress()",
    "decompress": "decompress()",
    "add_gb_per_s": "a += b, GB/s",
    "against_host": "times faster than the host",
    "against_torch_topk": "times faster than torch.topk",
}

Speeds = dict[str, dict[str, float]]  # by codec, and then by column


class _Case(NamedTuple):
    size: int
    threads: int
    input: str

    def title(self, on_gpu: bool) -> str:
        threads = "" if on_gpu else f"{counted(self.threads, 'thread')}, "
        return f"{self.size:,} float32, {threads}{INPUTS[self.input]}"

    def difference(self, base: "_Case") -> str:
        if self.threads != base.threads:
            return counted(self.threads, "thread")
        if self.size != base.size:
            return f"{self.size:,}"
        return self.input if self.input != base.input else "base"

    def gradient(self, seed: int) -> Array:
        if self.input == "ascending":
            return np.linspace(0, 1 + seed, self.size, dtype=np.float32)
        random = np.random.default_rng(seed)
        x = random.standard_normal(self.size, np.float32)
        if self.input == "zeros":
            x[random.random(self.size, np.float32) >= 0.001] = 0
        elif self.input == "rows":
            scales = np.exp(3 * np.random.default_rng(0).standard_normal(self.size // 1024 + 1))
            x *= np.repeat(scales.astype(np.float32), 1024)[: self.size]
        return x


def run(args: Namespace) -> int:
    on_gpu, rounds = args.device == "cuda", args.rounds
    report = Report(args, "bench kernels" + " --device cuda" * on_gpu)
    codecs = chosen_codecs(args.codec, _GPU_CODECS if on_gpu else LOSSY)
    cases = _cases(args, on_gpu)
    gpu, base = Gpu(codecs) if on_gpu else None, cases[0]
    speeds: dict[_Case, Speeds] = {case: {} for case in cases}
    with report.progress(len(cases) * len(codecs)):
        for case in cases:
            report.begin(case.title(on_gpu))
            gradients = [case.gradient(seed) for seed in range(_GRADIENTS)]
            for label, spec in codecs.items():
                speeds[case][label] = (
                    gpu.measure(spec, gradients, rounds)
                    if gpu
                    else cpu_kernels.measure(spec, gradients, case.threads, rounds, case == base)
                )
                report.advance()
    rows = [
        {"codec": label, "settings": str(codecs[label]), **case._asdict(), **measured}
        for case in cases
        for label, measured in speeds[case].items()
    ]
    results: dict[str, object] = {"rounds": rounds, "base": base._asdict(), "rows": rows}
    varied = {case.difference(base): speeds[case] for case in cases}
    title = f"{_TITLE}: {base.title(on_gpu)}"
    if gpu:
        results |= {"device": gpu.name, "cuda": gpu.cuda, "arrays": gpu.library.name}
        title += f", {gpu.name}"
        _show_gpu(report, speeds, gpu, rounds)
    else:
        counts = dict.fromkeys(case.threads for case in cases)
        gains = {count: cpu_kernels.add_speed_up(base.size, count, rounds) for count in counts}
        results["add_speed_up"] = gains
        _show_cpu(report, title, varied, gains, rounds)
        if any("torch_topk" in measured for measured in speeds[base].values()):
            report.note("torch.topk only selects: it neither keeps a residual nor packs indices.")
        elif any(spec.compressor == "topk" for spec in codecs.values()):
            report.note("Left out torch.topk: PyTorch is not installed.")
    report.finish(results, partial(plots.kernels, title, varied, on_gpu))
    return 0


def _cases(args: Namespace, on_gpu: bool) -> list[_Case]:
    """The base case, and then those that differ from it in one thing."""
    if on_gpu and args.threads:
        raise ConfigError("--threads is for --device cpu")
    sizes, inputs = args.size or _SIZES, args.input or list(INPUTS)
    threads = args.threads or ([1] if on_gpu else [1, read_compute().threads])
    if max(threads) > MAX_THREADS:
        raise ConfigError(f"--threads goes up to {MAX_THREADS}, not {max(threads)}")
    require_memory(4 * max(sizes) * (_GRADIENTS + 7), f"--size {max(sizes):,}")
    base = _Case(sizes[0], threads[0], inputs[0])
    cases = [base._replace(threads=count) for count in threads]
    cases += [base._replace(input=kind) for kind in inputs]
    cases += [base._replace(size=size) for size in sizes]
    return list(dict.fromkeys(cases))


def _table(report: Report, title: str, speeds: Speeds, columns: dict[str, str]) -> None:
    rows = (
        {"codec": codec}
        | {columns[key]: figure(own[key]) if key in own else None for key in columns}
        for codec, own in speeds.items()
    )
    report.table(title, rows)


def _show_cpu(
    report: Report, title: str, varied: dict[str, Speeds], gains: dict[int, float], rounds: int
) -> None:
    _table(report, title, varied["base"], _CPU_COLUMNS)
    others = {case: case for case in varied if case != "base"}
    for stage in ("encode", "decode") if others else ():
        own = {
            codec: {case: varied[case][codec][stage] for case in others} for codec in varied["base"]
        }
        _table(report, f"{stage.capitalize()}, with other threads, inputs and sizes", own, others)
    report.note(
        f"The median of {counted(rounds, 'round')}. Encoding includes error feedback where the "
        "codec has it. a += b runs on one thread, on arrays of the same size."
    )
    for threads, gain in gains.items():
        if threads > 1:
            report.note(f"On {threads} threads, a += b itself reaches {gain:.2f}.")
    if kinds := [f"{kind}: {INPUTS[kind]}" for kind in others if kind in INPUTS]:
        report.note("; ".join(kinds) + ".")


def _show_gpu(report: Report, speeds: dict[_Case, Speeds], gpu: Gpu, rounds: int) -> None:
    for case, own in speeds.items():
        _table(report, f"{_TITLE}: {case.title(on_gpu=True)}", own, _GPU_COLUMNS)
    report.note(
        f"{gpu.name}, with {gpu.library.name}'s arrays. The median of {counted(rounds, 'round')}. "
        "Kernels are timed on the device, with error feedback where the codec has it; whole calls "
        "add Python and the payload's copies.\n"
        "The host copies the array into pinned memory and compresses it there, and is set against "
        "compress(). torch.topk only selects, and is set against the kernels."
    )
