"""Which trainer or optimizer goes on under an earlier one's names, and so with its state."""

import warnings
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from ..compression.spec import Spec
from ..exchange.job import Job


@dataclass
class Claim:
    names: Any
    resumes: int  # the job's, when it was made
    loads: int = 0  # the job's, at its last exchange
    inherited: bool = False
    passed_on: bool = False
    warned: bool = False

    def check_loaded_together(self, job: Job, restored: bool, specs: Iterable[Spec]) -> None:
        """Only the next exchange can tell, since `load_state` may follow `load_states`."""
        alone, self.loads = restored and self.loads == job.loads, job.loads
        if alone and not self.warned and any(spec.ef or spec.mu is not None for spec in specs):
            self.warned = True
            warnings.warn(
                "the saved states of a trainer or an optimizer hold neither residuals nor the "
                "momentum in front of the codec, so in a new job those start from zero; call "
                "bps.save_state() and bps.load_state() too",
                stacklevel=4,
            )


_claims: WeakKeyDictionary[Job, dict[Hashable, list[Claim]]] = WeakKeyDictionary()


def claim(
    job: Job, params: Hashable, new_names: Callable[[], Any], restored: bool = False
) -> Claim:
    """One that is built again after `resume` must get the names that a new worker's gets. One that
    `load_states` has restored stands in for the latest on those parameters."""
    earlier = _claims.setdefault(job, {}).setdefault(params, [])
    old = next((each for each in earlier if each.resumes < job.resumes), None)
    if restored and earlier:
        old = earlier[-1]
    if old is None:
        earlier.append(Claim(new_names(), job.resumes))
    else:
        old.passed_on = True
        earlier[:] = [each for each in earlier if each is not old]
        earlier.append(Claim(old.names, job.resumes, old.loads, inherited=True, warned=old.warned))
    return earlier[-1]
