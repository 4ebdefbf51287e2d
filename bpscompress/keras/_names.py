"""What each variable is called in the job."""

import re
import weakref
from collections.abc import Callable, Sequence

from .._errors import ConfigError
from .._log import counted
from ..algorithms import GradientAveraging
from ..frontend import reservations
from ..runtime.group import Group
from ..runtime.job import Job
from ._parameter import KerasParameter
from ._types import Backend, Variable


class Names:
    """One optimizer's, or all tapes'."""

    def __init__(self, prefix: str | None = None) -> None:
        self._prefix = prefix
        self._parameters: dict[int, KerasParameter] = {}
        self._job: weakref.ref[Job] | None = None
        self._group: Callable[[], Group | None] = lambda: None
        self._resumes = 0
        self._names: weakref.WeakKeyDictionary[KerasParameter, str] = weakref.WeakKeyDictionary()
        self._taken: set[str] = set()

    def parameters(self, variables: Sequence[Variable], backend: Backend) -> list[KerasParameter]:
        for variable in variables:
            if (key := id(variable)) not in self._parameters:
                self._parameters[key] = KerasParameter(variable, backend)
                weakref.finalize(variable, self._parameters.pop, key).atexit = False
        parameters = [self._parameters[id(variable)] for variable in variables]
        if len(set(parameters)) < len(parameters):
            twice = next(parameter for parameter in parameters if parameters.count(parameter) > 1)
            raise ConfigError(f"{twice.path} is in the list of variables twice; pass it once")
        return parameters

    def are_of(self, job: Job) -> bool:
        return self._job is not None and self._job() is job and self._resumes == job.engine.resumes

    def by_position(self) -> dict[int, str]:
        """Those that have been agreed on."""
        return {parameter.position: name for parameter, name in self._names.items()}

    def averaging_in(
        self, job: Job, group: Group, parameters: Sequence[KerasParameter]
    ) -> GradientAveraging:
        """All workers call this together, since it agrees on names for those that are new."""
        if not self._job or self._job() is not job:
            identity = "keras", self._prefix, *(parameter.shape for parameter in parameters)
            self._reservation = reservations.reserve(
                job, identity, lambda: self._prefix or str(job.engine.next_number("wrapper"))
            )
        if not self.are_of(job) or self._group() is not group:
            self._group = weakref.ref(group)
            self._job, self._resumes = weakref.ref(job), job.engine.resumes
            self._names.clear()
            self._taken.clear()
            # The tapes' names last as long as the process, and must not keep a job's state alive.
            self._averaging = GradientAveraging(weakref.proxy(group), self._reservation.names)
        if new := [parameter for parameter in parameters if parameter not in self._names]:
            labels = self._agreed(group, new)
            self._taken.update(labels)
            for parameter, label in zip(new, labels, strict=True):
                parameter.name = f"{self._reservation.names}/{label}"
                self._names[parameter] = group.full_name(parameter.name)
        return self._averaging

    def _agreed(self, group: Group, parameters: list[KerasParameter]) -> list[str]:
        """Keras numbers layers as a process makes them, so a worker that has made more has other
        names. It then takes worker 0's, by position."""
        labels = self._labels(parameters)
        own = [(labels[parameter], parameter.shape) for parameter in parameters]
        first = group.broadcast_object(own, 0, f"{self._reservation.names}/names()")
        if sorted(own) == sorted(first):
            return [label for label, _ in own]
        if len(own) != len(first):
            group.engine.fail(
                f"has {counted(len(own), 'new variable')} to train, and worker 0 {len(first)}"
            )
        for (label, shape), (other, its_shape) in zip(own, first, strict=True):
            if shape != its_shape:
                group.engine.fail(f"has {label!r} {shape} where worker 0 has {other!r} {its_shape}")
        return [label for label, _ in first]

    def _labels(self, parameters: list[KerasParameter]) -> dict[KerasParameter, str]:
        """The layer's name and the variable's. The rest of a path is lost when a model is saved."""
        labels: dict[KerasParameter, str] = {}
        taken, counts = set(self._taken), dict[str, int]()
        for parameter in sorted(
            parameters, key=lambda parameter: _in_counting_order(parameter.path)
        ):
            label = stem = "/".join(parameter.path.split("/")[-2:])
            while label in taken:
                counts[stem] = counts.get(stem, 1) + 1
                label = f"{stem}({counts[stem]})"
            taken.add(labels.setdefault(parameter, label))
        return labels


def _in_counting_order(path: str) -> list[tuple[str, int]]:
    """So that `dense`, `dense_9` and `dense_10` keep their order, whichever number comes first."""
    parts = (re.split(r"_(?=\d+$)", part) for part in path.split("/"))
    return [(stem, int(number[0]) if number else 0) for stem, *number in parts]
