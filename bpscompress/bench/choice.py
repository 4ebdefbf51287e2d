"""Which codec to recommend, and how many servers. docs/choosing.md gives the reasons."""

import re
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from ..compression.spec import Spec
from .gradients import read_gradients
from .prediction import Cuts, Prediction, Setup, Traffic, predict
from .shapes import Tensors, holds_gradients, total_bytes
from .speeds import KernelSpeeds, Transport

# A step this much slower is accepted for a gentler codec, and for fewer servers.
FOR_ACCURACY, FOR_SERVERS = 1.05, 1.1

# One partition cannot be spread over servers, so many workers need smaller ones. Biases and the
# scales of norms stay under this threshold.
_FINER_CUTS = [Cuts(size, 16384) for size in (1_024_000, 256_000, 64_000)]
# Beyond both of these, more partitions balance the servers no better, and are slow to predict.
_MOST_PARTITIONS, _MOST_FOR_EACH_WORKER = 10_000, 32
_VOCABULARY = 10_000


class Advisor:
    """Predicts one model's step under any codec whose speeds are in `kernels`."""

    def __init__(self, tensors: Tensors, usual: Cuts, compute: float, transport: Transport) -> None:
        self.usual, self._compute, self._transport = usual, compute, transport
        self.kernels: dict[Spec, KernelSpeeds] = {}
        self._bytes = total_bytes(tensors)
        self._traffic = cache(partial(Traffic, tensors))

    def predict(self, spec: Spec, setup: Setup, cuts: Cuts | None = None) -> Prediction:
        traffic = self._traffic(spec, cuts or self.usual)
        return predict(traffic, setup, self.kernels[spec], self._transport, self._compute)

    def sent_bytes(self, spec: Spec) -> int:
        return self._traffic(spec, self.usual).sent

    def fewest_servers(self, spec: Spec, setup: Setup) -> tuple[Setup, Cuts]:
        counts = [*(2**i for i in range((setup.workers - 1).bit_length())), setup.workers]
        most = max(_MOST_PARTITIONS, _MOST_FOR_EACH_WORKER * setup.workers)
        finer = [cuts for cuts in _FINER_CUTS if self._bytes / cuts.partition_bytes <= most]
        steps = {
            (choice := setup._replace(servers=servers), cuts): self.predict(spec, choice, cuts).step
            for servers in counts
            for cuts in (self.usual, *finer)
        }
        enough = min(steps.values()) * FOR_SERVERS
        return next(choice for choice, step in steps.items() if step <= enough)

    def gentlest(self, steps: dict[Spec, float], least: float | None = None) -> Spec:
        """Of the codecs whose step is about as short as any, or as `least`, the mildest."""
        enough = (least or min(steps.values())) * FOR_ACCURACY
        fast = (spec for spec, step in steps.items() if step <= enough)
        return max(fast, key=lambda spec: (not spec.lossy, self.sent_bytes(spec)))


@dataclass(frozen=True)
class Needs:
    """What about a model and its optimizer can rule out a codec."""

    optimizer: str
    embeddings: list[str]
    framework: str = "pytorch"

    @property
    def is_sgd(self) -> bool:
        """Any other optimizer is taken to be Adam's kin."""
        return self.optimizer.endswith(("sgd", "nag"))

    @property
    def has_momentum(self) -> bool:
        """Of the kind that can move in front of a codec."""
        return self.optimizer in ("sgd", "nag")

    @property
    def has_local_steps(self) -> bool:
        return self.framework != "numpy"

    def local_objection(self, every: int | str) -> str | None:
        if self.is_sgd:
            return "meant for Adam"
        return None if every in (1, "auto") else "prefer auto"

    def objection(self, spec: Spec) -> str | None:
        """Why a codec is not recommended, however fast."""
        if not self.is_sgd and not spec.info.suits_adam:
            return "use local steps" if self.has_local_steps else "only for SGD"
        if replace(spec, opted_out=frozenset()).caution():
            return "trains badly"
        if spec.compressor in ("none", "quantize"):
            return None
        if spec.compressor not in ("onebit", "topk") or 0 < spec.kept(10**6) < 10**4:
            return "check accuracy"
        return "cannot say zero" if spec.compressor == "onebit" and self.embeddings else None


def embeddings(model: str, tensors: Tensors) -> list[str]:
    """Tables of which a batch touches few rows: seen in saved gradients, or else guessed."""
    tables = {name: shape for name, (_, shape) in tensors.items() if len(shape) == 2 and all(shape)}
    if holds_gradients(model):
        saved = read_gradients(Path(model))
        return [name for name in tables if saved[name].any(axis=1).mean() < 0.5]
    return [
        name
        for name, (rows, _) in tables.items()
        if rows >= _VOCABULARY or re.search(r"emb(ed|\b|_)|wte", name, re.IGNORECASE)
    ]
