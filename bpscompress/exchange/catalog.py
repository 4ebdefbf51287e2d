"""What a worker knows about each name: its declared spec, and its partitions with their state."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._errors import ConfigError
from .._log import counted, listed
from .._settings import Settings
from ..compression.partition import Partition, choose_kernels
from ..compression.spec import PLAIN, Spec, warn
from .signature import SUM, Signature

Form = tuple[np.dtype[Any], tuple[int, ...]]  # a tensor's type and shape


@dataclass(frozen=True)
class Plan:
    made_for: tuple[Form, bool]
    signature: Signature
    partitions: list[Partition]


class Catalog:
    def __init__(self, settings: Settings) -> None:
        self.kernels = choose_kernels(settings.compute.kernels)
        self._settings = settings
        self._specs: dict[str, Spec] = {}
        self._plans: dict[str, Plan] = {}
        self._cautions: set[str] = set()

    def spec(self, name: str) -> Spec:
        return self._specs.get(name, PLAIN)

    def declared(self) -> list[str]:
        return list(self._specs)

    def applied(self, name: str) -> Spec:
        return plan.signature.layout.spec if (plan := self._plans.get(name)) else PLAIN

    def foreseen(self, name: str, form: Form | None) -> Spec:
        if form is None:
            return self.spec(name)
        threshold = self._settings.min_compress_bytes
        return self.spec(name).applied_to(form[0], math.prod(form[1]), threshold)

    def declare(self, name: str, spec: Spec, revise: bool) -> None:
        """With `revise`, a name that has not been exchanged yet may get another spec."""
        known = self.spec(name)
        if known not in (spec, PLAIN) and not (revise and name not in self._plans):
            raise ConfigError(
                f"{name}: already declared as '{known}', so it cannot become '{spec}'; "
                "use another name"
            )
        if (caution := spec.caution()) and caution not in self._cautions:
            self._cautions.add(caution)
            warn(caution)
        if spec != known:
            self._plans.pop(name, None)
        self._specs[name] = spec

    def plan(self, name: str, form: Form, average: bool) -> Plan:
        old = self._plans.get(name)
        if old and old.made_for == (form, average):
            return old
        dtype, shape = form
        signature = Signature(
            name,
            SUM,
            dtype.name,
            shape,
            self._settings.partition_bytes,
            self._settings.min_compress_bytes,
            str(self.spec(name)),
            average,
        )
        layout = signature.layout
        rank = self._settings.place.rank
        partitions = [Partition(layout, i, self.kernels, rank) for i in range(layout.count)]
        if old and self.spec(name) != PLAIN:
            was = old.signature.layout
            stateful = layout.spec != PLAIN
            if (was.size, was.spec) != (layout.size, layout.spec) or (
                stateful and was.step != layout.step
            ):
                raise ConfigError(
                    f"{name}: it is compressed as {was.size} {was.dtype}, and cannot become "
                    f"{layout.size} {layout.dtype}; use another name"
                )
            for partition, before in zip(partitions, old.partitions, strict=stateful):
                partition.state = before.state
        plan = self._plans[name] = Plan((form, average), signature, partitions)
        return plan

    def describe(self, forms: Mapping[str, Form | None]) -> str:
        """Says how these tensors travel. A form of None is not known yet."""
        threshold = self._settings.min_compress_bytes
        groups: dict[Spec, list[str]] = {}
        exempt, sizes_unknown = 0, False
        for name, form in forms.items():
            spec = self.foreseen(name, form)
            sizes_unknown |= form is None and spec.compressor != "none" and threshold > 0
            if spec.lossy:
                groups.setdefault(spec, []).append(name)
            else:
                exempt += 1
        small = f"under {threshold:,} bytes (BYTEPS_MIN_COMPRESS_BYTES)"
        if not groups:
            asked = any(self.spec(name).compressor != "none" for name in forms)
            return "nothing is compressed" + (f": every float tensor is {small}" if asked else "")
        parts = [f"{spec} on {listed(names, 3)}" for spec, names in groups.items()]
        if exempt:
            parts.append(f"{counted(exempt, 'tensor')} uncompressed")
        if sizes_unknown:
            parts.append(f"no codec {small}")
        return "; ".join(parts)
