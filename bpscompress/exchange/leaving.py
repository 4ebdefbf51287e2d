"""How a worker leaves its job, and what becomes of its calls when it or another does.

Only the pipeline's thread uses this.
"""

import time
from collections.abc import Callable

from .._errors import JobError
from ..transport.link import PeerLost, WorkerLink
from . import wire
from .aggregator import left_early
from .channel import Channel, Channels
from .host import Host
from .operations import Operation
from .outbound import Outbound


class Leaving:
    def __init__(
        self,
        link: WorkerLink,
        channels: Channels,
        outbound: Outbound,
        refuse: Callable[[list[Operation]], None],
    ) -> None:
        self._link, self._channels, self._outbound, self._refuse = link, channels, outbound, refuse
        self.is_wanted = self.begins_no_more = False
        self.said_goodbye: float | None = None  # when
        self.unanswered = set(range(len(link.servers)))  # the servers that have yet to reply to it
        self.departed: str | None = None  # a worker whose server has gone with it
        self.dropped: set[tuple[int, int]] = set()  # the rounds that servers have given up

    def advance(self, host: Host | None, is_in_meeting: bool) -> None:
        if self.is_wanted and not (self.said_goodbye or is_in_meeting) and self._all_pushed():
            self._say_goodbye(host)
        if host and host.has_farewells:
            self._give_up_deserted_calls(host)
        if self.dropped or self.said_goodbye or self.departed:
            self._give_up_optional_calls()
        if self.departed:
            self._go_on_without_servers()

    def check_deadline(self, now: float, timeout: float) -> None:
        waited = now - (self.said_goodbye or now)
        if self.unanswered and not self._channels.busy and waited > timeout:
            raise PeerLost(
                f"{self._link.label} waited {timeout:g} s (BPSCOMPRESS_TIMEOUT) to take its leave "
                f"of {self._link.servers[min(self.unanswered)]}"
            )

    def _all_pushed(self) -> bool:
        return self._outbound.idle and all(
            all(each.flags & wire.OPTIONAL for each in channel.queue)
            or (channel.results_due and len(channel.queue) == 1 and not channel.queue[0].continues)
            for channel in self._channels.busy
        )

    def _say_goodbye(self, host: Host | None) -> None:
        """Said before the results are back, so that a server can tell a round that never ends."""
        if host and not self.begins_no_more:
            host.say_farewell()
        self.begins_no_more = True
        if not any(channel.relay and channel.relay.waiting for channel in self._channels.busy):
            self.said_goodbye = time.monotonic()
            for server in range(len(self._link.servers)):
                self._link.send(server, b"")

    def _give_up_deserted_calls(self, host: Host) -> None:
        for channel in list(self._channels.busy):
            if (rank := host.deserter(channel)) is None:
                continue
            if not _is_optional(channel):
                raise JobError(left_early(f"worker {rank}", channel.name, channel.sequence))
            if self._outbound.recall(channel):
                self._refuse(self._channels.clear(channel))

    def _give_up_optional_calls(self) -> None:
        """Those that can have no result, since this worker or another is leaving."""
        refused = []
        for channel in [*filter(_is_optional, self._channels.busy)]:
            if channel.results_due:
                unheard = bool(self.departed and channel.results_unheard)
                hopeless = unheard or (channel.tensor, channel.sequence) in self.dropped
            else:
                hopeless = bool(self.said_goodbye or self.departed)
            if hopeless and self._outbound.recall(channel):
                refused += self._channels.clear(channel)
        self._refuse(refused)

    def _go_on_without_servers(self) -> None:
        for channel in self._channels.busy:
            if (channel.results_unheard or channel.placing) and not _is_optional(channel):
                raise JobError(left_early(str(self.departed), channel.name, channel.sequence))
        if self.said_goodbye is not None:
            self.unanswered.clear()


def _is_optional(channel: Channel) -> bool:
    return bool(channel.queue[0].flags & wire.OPTIONAL)
