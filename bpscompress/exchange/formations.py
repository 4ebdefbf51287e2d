"""What an engine does differently in a job whose workers come and go."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .._log import log
from ..transport.crew import BLOCKS, Crew
from ..transport.link import Interrupted
from .operations import Operation


class Formations:
    def __init__(self, crew: Crew) -> None:
        self.crew = crew
        # Grows whenever the workers' common state does, so the highest is the latest.
        self.version = -1 if crew.is_late else 0
        # That of the open block, if there is one. It takes the occasion.
        self.regroup_block: Callable[[str], None] | None = None
        self.has_had_block = False
        self.leaves_early = False
        # Under local steps the script's own calls only measure, so they need not end the training.
        self.forgives_calls = False
        self.is_catching_up = False  # in the step that it has joined, which the others have begun
        self._has_warned = False

    @property
    def awaits_state(self) -> bool:
        """Whether it is a newcomer, whose script has yet to reach a block."""
        return self.crew.formation == 0 and self.crew.is_late

    def goes_alone(self, is_interrupted: bool) -> bool:
        return self.forgives_calls and (is_interrupted or self.is_catching_up)

    @contextmanager
    def in_earnest(self) -> Iterator[None]:
        """For an algorithm's own calls, which never go alone."""
        before, self.forgives_calls = self.forgives_calls, False
        try:
            yield
        finally:
            self.forgives_calls = before

    def end_alone(self, operation: Operation) -> None:
        """As if all other workers had dropped out."""
        name = operation.signature.name
        if not (operation.ready and operation.end_alone()):
            raise Interrupted(f"{name}: the workers that this call needs cannot be reached")
        if not (self._has_warned or self.is_catching_up):
            self._has_warned = True
            log.warning("until the workers have regrouped, %r covers this worker alone", name)
        operation.future.settle()

    def lack_of_workers(self) -> str | None:
        """Without a block, no newcomer could ever catch up."""
        if self.has_had_block or not self.crew.shortage:
            return None
        return (
            f"{self.crew.shortage}. That leaves fewer workers than the least of {self.crew.least}, "
            f"and only a script with {BLOCKS} can wait for others"
        )
