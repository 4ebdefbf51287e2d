"""Keeps a worker's calls back while a checkpoint is at work, and lets them go on afterwards."""

from collections.abc import Callable, Mapping
from typing import Protocol

from . import wire
from .channel import Channels
from .future import Future
from .host import Host
from .operations import Operation
from .outbound import Outbound
from .withdrawals import Withdrawal


class Loop(Protocol):
    """What a hold needs of the pipeline. Only `ask` may be called from another thread."""

    host: Host | None

    def ask(self, action: Callable[[Future], None]) -> None: ...

    def enqueue_submitted(self) -> None: ...

    def enqueue(self, operation: Operation) -> None: ...

    def refuse(self, operations: list[Operation]) -> None: ...


class Hold:
    def __init__(self, loop: Loop, channels: Channels, outbound: Outbound) -> None:
        self.deferred: list[Operation] | None = None  # what has come while it lasts
        self.withdrawal: Withdrawal | None = None
        self._loop, self._channels, self._outbound = loop, channels, outbound
        self._withdrawn = Future()

    def begin(self) -> list[str]:
        """Returns the names that have calls under way."""
        names: list[str] = []

        def begin(done: Future) -> None:
            self._loop.enqueue_submitted()
            self.deferred = []
            names.extend(channel.name for channel in self._channels.busy)
            done.settle()

        self._loop.ask(begin)
        return names

    def withdraw(self, common: Mapping[str, int]) -> list[Operation]:
        """Lets so many of each name's calls end, and returns the rest."""
        when_taken = host.begin_epoch if (host := self._loop.host) else lambda: None
        withdrawal = Withdrawal(self._channels, self._outbound, common, when_taken)

        def begin(done: Future) -> None:
            self.withdrawal, self._withdrawn = withdrawal, done

        self._loop.ask(begin)
        return withdrawal.taken

    def end(self, withdrawn: list[Operation], refused: list[Operation]) -> None:
        """Queues the withdrawn calls again. If no other worker makes them, the job ends well."""

        def resume(done: Future) -> None:
            deferred, self.deferred = self.deferred or [], None
            for operation in withdrawn:
                operation.flags |= wire.OPTIONAL
            self._loop.refuse(refused)
            for operation in (*withdrawn, *deferred):
                self._loop.enqueue(operation)
            done.settle()

        self._loop.ask(resume)

    def advance(self) -> None:
        """For the loop, in each pass."""
        if self.withdrawal and self.withdrawal.advance():
            self.withdrawal = None
            self._withdrawn.settle()
