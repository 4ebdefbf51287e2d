"""`bpscompress advise`: measures this host, predicts each way to train, and says which to use."""

import shlex
from argparse import Namespace

from .._errors import ConfigError
from ..algorithms.local.recipe import AUTO, CODEC
from ..compression.spec import PLAIN, Spec
from ..compression.threshold import lowered_threshold
from ..settings import Settings, read_settings
from . import advice_text, snippets
from .advice_text import Row, Scaled
from .choice import FOR_ACCURACY, Advisor, Needs, embeddings
from .cluster import environment, server_count
from .local_prediction import CHANGES, LocalPredictor, Rounds, batches_to_accumulate
from .prediction import Cuts, Setup
from .presets import chosen_codecs
from .report import JobSummary, Report
from .shapes import Tensors, describe_model, total_bytes, total_elements
from .speeds import measure_arithmetic, measure_kernels, measure_transport
from .units import figure, link_text


def run(args: Namespace) -> int:
    report = Report(args, "advise")
    if 1 in args.workers:
        raise ConfigError("one worker has nobody to exchange with, so do not compress")
    workers, servers = args.workers[0], server_count(args, args.workers[0])
    setup = Setup(args.link, workers, servers, args.colocate, args.round_trip)
    (tensors, tables), settings = describe_model(args.model), read_settings("worker", environment())
    tables = embeddings(args.model, tensors) if tables is None else tables
    needs = Needs(args.optimizer, tables, args.framework)
    codecs, local = _candidates(args.codec, needs), None
    with report.progress(len(codecs) + 1 + needs.has_local_steps):
        report.begin("timing a short job")
        transport = measure_transport(not args.no_secret, loopback=args.link is None)
        usual = Cuts(settings.partition_bytes, _threshold(tensors, settings, needs))
        advisor, elements = (
            Advisor(tensors, usual, args.compute, transport),
            total_elements(tensors),
        )
        for spec, label in codecs.items():
            report.advance()
            report.begin(f"timing {label}")
            advisor.kernels[spec] = measure_kernels(spec, elements)
        if needs.has_local_steps:
            report.advance()
            report.begin("timing local steps")
            speeds = measure_kernels(CHANGES, elements), measure_arithmetic(elements)
            local = LocalPredictor(tensors, usual, *speeds, transport, args.compute)

    rows = {spec: _row(advisor, setup, spec, label, needs) for spec, label in codecs.items()}
    suitable = {spec: row.codec for spec, row in rows.items() if not row.objection}
    steps = {spec: rows[spec].step_ms for spec in suitable}
    local_rows = [_local_row(each, needs) for each in local.choices(setup)] if local else []
    fastest = min(steps, key=steps.__getitem__)
    accumulating = _accumulating(advisor, setup, fastest, rows[fastest], args.compute)
    scaling = [_scaled(advisor, suitable, setup._replace(workers=n)) for n in args.workers]

    # Any codec that suits is gentler than local steps, which come in order of gentleness too.
    allowed = [row for row in local_rows if not row.objection]
    least = min([steps[fastest], *(row.step_ms for row in allowed)])
    params, lines = None, []
    if steps[fastest] > least * FOR_ACCURACY:
        best = next(row for row in allowed if row.step_ms <= least * FOR_ACCURACY)
        lines = snippets.for_local_steps(needs.framework, best.every or 1)
    else:
        best = rows[spec := advisor.gentlest(steps, least)]
        if spec.lossy:
            params = snippets.keywords(spec, needs.has_momentum)
            lines = snippets.for_gradients(needs.framework, spec, needs.has_momentum)

    size, link = total_bytes(tensors), link_text(args.link)
    job = JobSummary(args.model, len(tensors), size, link, workers, servers, args.colocate)
    trip = f", {figure(1000 * args.round_trip)} ms round trip" if args.round_trip else ""
    title = f"Predicted for {job}{trip}, {figure(1000 * args.compute)} ms of compute"
    shown = [*rows.values(), *local_rows, *filter(None, [accumulating])]
    advice_text.show_tables(report, title, shown, best, scaling)
    advice_text.show_advice(report, job, best, lines, needs)
    advice_text.show_cautions(report, best, accumulating, needs)
    advice_text.show_better_setup(report, scaling[0], best, usual)
    report.note("The exchange and the step assume a host like this one for each process.")
    report.note(f"The column for one host predicts this{', with no round trip' * bool(trip)}:")
    report.verbatim(_check_command(args, job))
    results = {
        "compute_ms": 1000 * args.compute,
        "round_trip_ms": 1000 * args.round_trip,
        "optimizer": args.optimizer,
        "framework": args.framework,
        "embeddings": needs.embeddings,
        "predictions": [row._asdict() for row in rows.values()],
        "local_steps": [row._asdict() for row in local_rows],
        "accumulation": accumulating._asdict() if accumulating else None,
        "recommended": best.codec,
        "compression_params": params,
        "every": best.every,
        "lines": lines,
        "scaling": [row._asdict() for row in scaling],
    }
    report.finish(job._asdict() | results)
    return 0


def _row(advisor: Advisor, setup: Setup, spec: Spec, label: str, needs: Needs) -> Row:
    exchange, one_host, step, _ = (1000 * seconds for seconds in advisor.predict(spec, setup))
    sent = advisor.sent_bytes(spec)
    return Row(label, str(spec), sent, exchange, one_host, step, needs.objection(spec))


def _local_row(rounds: Rounds, needs: Needs) -> Row:
    every, steps = rounds.every, rounds.steps
    label = f"local steps, auto ({steps})" if every == AUTO else f"local steps, every={every}"
    times = 1000 * rounds.exchange, None, 1000 * rounds.step
    return Row(
        label, CODEC, rounds.sent // steps, *times, needs.local_objection(every), every, steps
    )


def _accumulating(
    advisor: Advisor, setup: Setup, spec: Spec, row: Row, compute: float
) -> Row | None:
    """That codec with enough batches in a step, unless one is enough."""
    alone = advisor.predict(spec, setup)
    if (batches := batches_to_accumulate(alone, compute)) == 1:
        return None
    return row._replace(
        codec=f"{row.codec}, {batches} batches",
        sent_bytes=row.sent_bytes // batches,
        one_host_ms=None,
        step_ms=1000 * (compute + (alone.step - compute) / batches),
        objection="fewer steps",
        batches=batches,
    )


def _threshold(tensors: Tensors, settings: Settings, needs: Needs) -> int:
    usual = settings.min_compress_bytes
    if settings.chose_threshold or needs.framework not in ("pytorch", "ddp"):
        return usual
    return lowered_threshold([total_bytes({"": each}) for each in tensors.values()], usual) or usual


def _candidates(typed: list[str] | None, needs: Needs) -> dict[Spec, str]:
    codecs = chosen_codecs(typed)
    if any(spec.mu is not None for spec in codecs.values()):
        raise ConfigError("--codec: leave momentum out; --optimizer decides where it goes")
    # Or the advice would be not to compress, only because the given codecs do not suit.
    if all(needs.objection(spec) for spec in codecs.values()):
        presets = chosen_codecs(None)
        codecs |= {label: spec for label, spec in presets.items() if not needs.objection(spec)}
    return {PLAIN: "none"} | {spec: label for label, spec in codecs.items()}


def _scaled(advisor: Advisor, codecs: dict[Spec, str], setup: Setup) -> Scaled:
    needed = {spec: advisor.fewest_servers(spec, setup) for spec in codecs}
    ms = {spec: 1000 * advisor.predict(spec, *choice).step for spec, choice in needed.items()}
    best = advisor.gentlest(ms)
    (chosen, cuts), (plain, _) = needed[best], needed[PLAIN]
    return Scaled(
        setup.workers, codecs[best], chosen.servers, *cuts, ms[best], plain.servers, ms[PLAIN]
    )


def _check_command(args: Namespace, job: JobSummary) -> str:
    words = ["bpscompress", "bench", "exchange", "--model", job.model]
    words += ["--link", job.link.lower().replace(" ", "").removesuffix("/s")]
    words += ["-n", str(job.workers), "-s", str(job.servers)]
    words += ["--colocate"] * args.colocate + ["--no-secret"] * args.no_secret
    for codec in args.codec or ():
        words += ["--codec", codec]
    return shlex.join(words)
