"""`bpscompress advise`: which codec to use, if any, and how many servers."""

import json
import math
import re
import shlex
from argparse import Namespace
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..._log import counted, listed
from ..._settings import read_settings
from ...compression.spec import PLAIN, Spec
from ...exchange.catalog import Form
from .cluster import Record, environment
from .gradients import read_gradients
from .prediction import Cuts, Prediction, Setup, Traffic, predict
from .presets import as_params, chosen_codecs
from .report import Report, Results, job_title
from .shapes import holds_gradients, read_model, total_bytes
from .speeds import KernelSpeeds, Transport, measure_kernels, measure_transport
from .units import bytes_text, figure, link_text

# A step this much slower is accepted for a gentler codec, and for fewer servers.
_FOR_ACCURACY, _FOR_SERVERS = 1.05, 1.1
# One partition cannot be spread over servers, so many workers need smaller ones. Biases and the
# scales of norms stay under this threshold.
_FINER_CUTS = [Cuts(size, 16384) for size in (1_024_000, 256_000, 64_000)]
_WITH_MOMENTUM = ("sgd", "nag")


class Advisor:
    def __init__(self, forms: dict[str, Form], compute: float, transport: Transport) -> None:
        self._compute, self._transport = compute, transport
        settings = read_settings("worker", environment())
        self._usual = Cuts(settings.partition_bytes, settings.min_compress_bytes)
        self.kernels: dict[Spec, KernelSpeeds] = {}
        self._traffic = cache(partial(Traffic, forms))

    def predict(self, spec: Spec, setup: Setup, cuts: Cuts | None = None) -> Prediction:
        traffic = self._traffic(spec, cuts or self._usual)
        return predict(traffic, setup, self.kernels[spec], self._transport, self._compute)

    def sent_bytes(self, spec: Spec) -> int:
        return self._traffic(spec, self._usual).sent

    def fewest_servers(self, spec: Spec, setup: Setup) -> tuple[Setup, Cuts]:
        counts = [*(2**i for i in range((setup.workers - 1).bit_length())), setup.workers]
        steps = {
            (choice := replace(setup, servers=servers), cuts): self.predict(spec, choice, cuts).step
            for servers in counts
            for cuts in (self._usual, *(_FINER_CUTS if spec.lossy else ()))
        }
        enough = min(steps.values()) * _FOR_SERVERS
        return next(choice for choice, step in steps.items() if step <= enough)


@dataclass(frozen=True)
class Needs:
    optimizer: str
    embeddings: list[str]

    def objection(self, spec: Spec) -> str | None:
        """Why a codec is not recommended, however fast. docs/choosing.md has the evidence."""
        if spec.caution():
            return "trains badly"
        if spec.compressor in ("none", "quantize"):
            return None
        if spec.compressor not in ("onebit", "topk") or 0 < spec.kept(10**6) < 10**4:
            return "check its accuracy"
        if not self.optimizer.endswith(("sgd", "nag")):
            return "only for SGD"
        return "not for embeddings" if spec.compressor == "onebit" and self.embeddings else None


def run(args: Namespace) -> int:
    report = Report(args, "advise")
    codecs = {"none": PLAIN} | chosen_codecs(args.codec)
    forms = read_model(args.model)
    needs = Needs(args.optimizer, _embeddings(args.model, forms))
    elements = sum(math.prod(shape) for _, shape in forms.values())
    with report.progress(len(codecs) + 1) as bar:
        bar.begin("timing a short job")
        transport = measure_transport(not args.no_secret, loopback=args.link is None)
        advisor = Advisor(forms, args.compute, transport)
        for label, spec in codecs.items():
            bar.advance()
            bar.begin(f"timing {label}")
            advisor.kernels[spec] = measure_kernels(spec, elements)

    workers = args.workers[0]
    servers = args.servers or (workers if args.colocate else 1)
    setup = Setup(args.link, workers, servers, args.colocate)
    rows = [_row(advisor, label, spec, setup, needs) for label, spec in codecs.items()]
    fit = sorted((row for row in rows if not row["objection"]), key=lambda row: -row["sent_bytes"])
    enough = min(row["step_ms"] for row in fit) * _FOR_ACCURACY
    # Where nothing is large enough to be compressed, every codec comes to the same as none.
    best = next(row for row in (rows[0], *fit) if row["step_ms"] <= enough)
    spec = codecs[best["codec"]]
    results = {
        "model": args.model,
        "tensors": len(forms),
        "bytes": total_bytes(forms),
        "link": link_text(args.link),
        "workers": workers,
        "servers": setup.servers,
        "colocated": setup.colocated,
        "compute_ms": 1000 * args.compute,
        "optimizer": args.optimizer,
        "embeddings": needs.embeddings,
        "predictions": rows,
        "recommended": best["codec"],
        "compression_params": _params(spec, args.optimizer),
        "scaling": [_scaled(advisor, spec, replace(setup, workers=n)) for n in args.workers],
    }
    _show(report, results)
    report.note(f"To check the predictions for one host: {_check_command(args, setup)}")
    report.finish(results)
    return 0


def _embeddings(model: str, forms: dict[str, Form]) -> list[str]:
    """Tensors of which a batch touches few rows: seen in saved gradients, else guessed by name."""
    tables = [name for name, (_, shape) in forms.items() if len(shape) == 2 and min(shape) > 1]
    if holds_gradients(model):
        saved = read_gradients(Path(model))
        return [name for name in tables if saved[name].any(axis=1).mean() < 0.5]
    return [name for name in tables if re.search(r"emb(ed|\b|_)|wte", name, re.IGNORECASE)]


def _row(advisor: Advisor, label: str, spec: Spec, setup: Setup, needs: Needs) -> Record:
    predicted = advisor.predict(spec, setup)
    return {
        "codec": label,
        "settings": str(spec),
        "sent_bytes": advisor.sent_bytes(spec),
        **{f"{name}_ms": 1000 * seconds for name, seconds in predicted._asdict().items()},
        "objection": needs.objection(spec),
    }


def _scaled(advisor: Advisor, spec: Spec, setup: Setup) -> Record:
    setup, cuts = advisor.fewest_servers(spec, setup)
    predicted = advisor.predict(spec, setup, cuts)
    return {
        "workers": setup.workers,
        "servers": setup.servers,
        **cuts._asdict(),
        "exchange_ms": 1000 * predicted.exchange,
        "step_ms": 1000 * predicted.step,
        "uncompressed_step_ms": 1000 * advisor.predict(PLAIN, setup, cuts).step,
    }


def _params(spec: Spec, optimizer: str) -> dict[str, Any] | None:
    if not spec.lossy:
        return None
    params: dict[str, Any] = {
        key: int(value) if value.isdecimal() else True if value == "true" else value
        for key, value in as_params(replace(spec, mu=None)).items()
    }
    if spec.ef and optimizer in _WITH_MOMENTUM:
        params["momentum"] = "nesterov"
    return params


def _check_command(args: Namespace, setup: Setup) -> str:
    words = ["bpscompress", "bench", "exchange", "--model", args.model]
    words += ["--link", link_text(args.link).lower().replace(" ", "").removesuffix("/s")]
    words += ["-n", str(setup.workers), "-s", str(setup.servers)]
    words += ["--colocate"] * args.colocate + ["--no-secret"] * args.no_secret
    return shlex.join(
        [*words, *(word for codec in args.codec or () for word in ("--codec", codec))]
    )


def _show(report: Report, results: Results) -> None:
    rows = {row["codec"]: row for row in results["predictions"]}
    plain, best = rows["none"], rows[results["recommended"]]
    report.table(
        f"Predicted for {job_title(results)}, {figure(results['compute_ms'])} ms of compute",
        ["codec", "sent", "exchange, ms", "on one host", "step, ms", "speed-up", ""],
        (
            [
                row["codec"],
                bytes_text(row["sent_bytes"]),
                *(figure(row[key]) for key in ("exchange_ms", "one_host_ms", "step_ms")),
                f"{figure(plain['step_ms'] / row['step_ms'])}x",
                "recommended" if row is best else row["objection"] or "",
            ]
            for row in rows.values()
        ),
    )
    if len(results["scaling"]) > 1:
        keys = "workers", "servers", *Cuts._fields
        times = "exchange_ms", "step_ms", "uncompressed_step_ms"
        report.table(
            f"The servers that {best['codec']} is predicted to need",
            [*keys[:2], "partition", "threshold", "exchange, ms", "step, ms", "uncompressed"],
            (
                [*(str(row[key]) for key in keys), *(figure(row[key]) for key in times)]
                for row in results["scaling"]
            ),
        )
        report.note("Set those as BYTEPS_PARTITION_BYTES and BYTEPS_MIN_COMPRESS_BYTES.\n")
    if best is plain:
        report.note("Advice: do not compress. No codec that suits makes a step 5% faster.\n")
    else:
        report.note(
            f"Advice: {best['codec']}, the gentlest codec within 5% of the fastest that suits "
            f"{results['optimizer']}. Give the trainer:\n\n"
            f"    compression_params={_as_python(results['compression_params'])}\n"
        )
    if results["embeddings"] and any(row["settings"].startswith("onebit") for row in rows.values()):
        report.note(
            f"One bit cannot say zero, so onebit would move the rows of "
            f"{listed(results['embeddings'], 3)} that no batch touched. Top-k leaves them alone."
        )
    wanted = results["scaling"][0]
    if wanted["step_ms"] * _FOR_SERVERS < best["step_ms"]:
        report.note(
            f"With {counted(wanted['servers'], 'server')}, BYTEPS_PARTITION_BYTES="
            f"{wanted['partition_bytes']} and BYTEPS_MIN_COMPRESS_BYTES="
            f"{wanted['min_compress_bytes']}, a step would take {figure(wanted['step_ms'])} ms."
        )
    report.note(
        "The exchange and the step assume a host like this one for each process, and a step hides "
        "what it can behind its backward pass."
    )


def _as_python(params: dict[str, Any]) -> str:
    return json.dumps(params).replace(": true", ": True")
