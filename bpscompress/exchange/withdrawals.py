"""Takes calls that not every worker has made out of their queues and off the servers.

Only the pipeline's thread uses this.
"""

from collections.abc import Callable, Mapping

from .._errors import Error
from . import wire
from .channel import Channel, Channels
from .operations import Operation
from .outbound import Outbound


class Withdrawal:
    """No worker may make a call meanwhile, or a round could end while a push is taken from it."""

    def __init__(
        self,
        channels: Channels,
        outbound: Outbound,
        common: Mapping[str, int],
        when_taken: Callable[[], None],
    ) -> None:
        """`common` has, by name, the number of calls that every worker has made."""
        self._when_taken = when_taken
        self.taken: list[Operation] = []  # in the order they were made, for each name
        self._channels, self._outbound, self._common = channels, outbound, common
        self._returns_due: dict[Channel, int] | None = None

    def advance(self) -> bool:
        """Returns whether the common calls have ended, and the others have been taken out."""
        busy = self._channels.busy
        if self._returns_due is None:
            if not self._outbound.idle or any(
                channel.made - len(channel.queue) < self._common[channel.name] for channel in busy
            ):
                return False
            self._returns_due = {}
            for channel in list(busy):
                if count := self._ask_back(channel):
                    self._returns_due[channel] = count
                self.taken += self._channels.clear(channel)
            self._when_taken()
        return not self._returns_due

    def returned(self, channel: Channel, entry: wire.Entry) -> None:
        assert self._returns_due is not None
        if (pushed := channel.current.pushed) is not None:
            pushed[entry.partition] = entry.body
        self._returns_due[channel] -= 1
        if not self._returns_due[channel]:
            del self._returns_due[channel], channel.current

    def _ask_back(self, channel: Channel) -> int:
        """Returns the number of its pushes."""
        if not channel.results_due:
            return 0
        operation, flags, pushed = channel.current, 0, channel.pushed()
        channel.tally.raw_bytes -= operation.raw_bytes
        if operation.has_state:
            flags, operation.pushed = wire.SEND_BACK, operation.pushed or {}
        for index in pushed:
            entry = wire.header(wire.WITHDRAW, 0, channel.tensor, index, channel.sequence, flags)
            self._outbound.send(channel.servers[index], entry)
        return len(pushed)


def refuse(operations: list[Operation]) -> None:
    # In a framework's engine, the arrays that are still to come may depend on the others.
    for operation in sorted(operations, key=lambda each: each.ready):
        operation.future.settle(
            Error(
                f"{operation.signature.name}: this call was withdrawn, since not every worker had "
                "made it when they saved or loaded their state"
            )
        )
