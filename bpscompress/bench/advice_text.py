"""What `advise` has found, and the tables and sentences in which it says so."""

from typing import Literal, NamedTuple

from .._log import counted, listed
from .choice import FOR_SERVERS, Needs
from .prediction import Cuts
from .report import JobSummary, Report
from .units import bytes_text, figure

_VARIABLES = ("BYTEPS_PARTITION_BYTES", "BYTEPS_MIN_COMPRESS_BYTES")  # that set the Cuts
_SCALED_HEADINGS = (
    *("workers", "codec", "servers", "partition", "threshold", "step, ms"),
    *("none: servers", "none: step, ms"),
)


class Row(NamedTuple):
    """One way to train. Its bytes and its step are for one batch, so that all rows compare."""

    codec: str
    settings: str
    sent_bytes: int
    exchange_ms: float
    one_host_ms: float | None
    step_ms: float
    objection: str | None
    every: int | Literal["auto"] | None = None  # for local steps
    batches: int = 1  # for each exchange


class Scaled(NamedTuple):
    """The advice where every codec, and none, may have as many servers as it needs."""

    workers: int
    codec: str
    servers: int
    partition_bytes: int
    min_compress_bytes: int
    step_ms: float
    uncompressed_servers: int
    uncompressed_step_ms: float


def show_tables(
    report: Report, title: str, rows: list[Row], best: Row, scaling: list[Scaled]
) -> None:
    def cells(row: Row) -> dict[str, str]:
        return {
            "codec": row.codec,
            "sent": bytes_text(row.sent_bytes),
            "step, ms": figure(row.step_ms),
            "speed-up": f"{figure(rows[0].step_ms / row.step_ms)}x",
            "verdict": "recommended" if row is best else row.objection or "",
            # A narrow terminal moves the last columns into a second table.
            "exchange, ms": figure(row.exchange_ms),
            "on one host": "" if row.one_host_ms is None else figure(row.one_host_ms),
        }

    def scaled_cells(row: Scaled) -> dict[str, str]:
        texts = (figure(value) if isinstance(value, float) else str(value) for value in row)
        return dict(zip(_SCALED_HEADINGS, texts, strict=True))

    report.table(title, map(cells, rows))
    if len(scaling) > 1:
        title = "Predicted for gradients, with as many servers as it takes"
        report.table(title, map(scaled_cells, scaling))
        report.note(f"Partition and threshold are {' and '.join(_VARIABLES)}.\n")


def show_advice(report: Report, job: JobSummary, best: Row, lines: list[str], needs: Needs) -> None:
    advice = f"Advice for {counted(job.workers, 'worker')} and {counted(job.servers, 'server')}"
    if not lines:
        report.note(f"{advice}: do not compress. Nothing that suits saves 5% of a step.\n")
        return
    if best.every:
        report.note(
            f"{advice}: local steps, because no codec whose gradients suit {needs.optimizer} is "
            "within 5% of their speed."
        )
    else:
        report.note(
            f"{advice}: {best.codec}, the gentlest codec within 5% of the fastest that suits "
            f"{needs.optimizer}."
        )
    report.verbatim(*lines)
    if best.every == "auto":
        report.note(
            f'every="auto" is predicted to settle on a round every {best.batches} steps. Longer '
            "rounds cost more loss; docs/performance.md has figures."
        )
    if any("nesterov" in line for line in lines):
        how = (
            "Give your own momentum as mu, and update the weights without one."
            if needs.framework == "numpy"
            else "It is taken from the optimizer."
        )
        report.note(f"That moves the momentum in front of the codec, as Nesterov's. {how}")


def show_cautions(report: Report, best: Row, accumulating: Row | None, needs: Needs) -> None:
    if accumulating:
        report.note(
            f"The link would keep up with gradients if a step accumulated {accumulating.batches} "
            "batches; that row's bytes and time are for one of them. This trains with a larger "
            "batch and so with fewer steps, which costs much loss at equal tokens."
        )
    if not needs.is_sgd:
        if needs.framework == "numpy" and accumulating:
            report.note("Local steps would send less, but they need PyTorch, Keras or Gluon.")
    elif needs.embeddings:
        report.note(
            "One bit cannot say zero, so onebit would move the rows of "
            f"{listed(needs.embeddings, 3)} that no batch touched. Top-k leaves them alone."
        )
    elif best.settings.startswith("onebit"):
        report.note("One bit cannot say zero: if the model has an embedding, give that top-k.")


def show_better_setup(report: Report, wanted: Scaled, best: Row, usual: Cuts) -> None:
    if wanted.step_ms * FOR_SERVERS < best.step_ms:
        cuts = zip(
            _VARIABLES, (wanted.partition_bytes, wanted.min_compress_bytes), usual, strict=True
        )
        codec = wanted.codec + " in place of local steps" * bool(best.every)
        changes = [counted(wanted.servers, "server"), codec]
        changes += [f"{name}={new}" for name, new, old in cuts if new != old]
        report.note(f"With {', '.join(changes)}: {figure(wanted.step_ms)} ms a step.")
