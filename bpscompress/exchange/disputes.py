"""How a job outlasts an uncompressed call that its workers disagree on.

A server that has heard every member in such a round tells them all. Each then stops pushing, and
retracts the call at every server, since the workers may not even agree on its partitions. A server
answers once all have, so that no push of that call is left when the name's next one begins.
"""

from collections.abc import Callable, Iterator, Sequence, Set

from .._errors import MismatchError
from .._log import log
from ..transport.link import Bytes
from . import wire
from .channel import Channel
from .members import members_of
from .outbound import Outbound
from .signature import LOAD, SAVE, Signature


def may_be_retracted(*signatures: Signature) -> bool:
    """A call with a codec has changed its residual by the time that a server sees it."""
    return all(each.spec == "none" and each.call not in (SAVE, LOAD) for each in signatures)


class Retractions:
    """A server's side."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._awaited: dict[int, tuple[Sequence[int], set[int]]] = {}  # members, and who is left

    def hear(self, rank: int, entry: wire.Entry) -> None:
        members = members_of(str(entry.body, errors="replace"), self._workers)
        self._awaited.setdefault(entry.tensor, (members, {*members}))[1].discard(rank)

    def complete(self, absent: Set[int]) -> Iterator[tuple[int, list[tuple[int, Bytes]]]]:
        """Each tensor whose call all have retracted, with the answers to them."""
        for tensor in [tensor for tensor, (_, left) in self._awaited.items() if left <= absent]:
            word = wire.header(wire.RETRACTED, 0, tensor)
            yield tensor, [(rank, word) for rank in self._awaited.pop(tensor)[0]]


class Disputes:
    """A worker's side. Only the pipeline's thread changes it, except for `unread`."""

    def __init__(
        self, outbound: Outbound, servers: int, end: Callable[[Channel, MismatchError], None]
    ) -> None:
        self.reasons: dict[Channel, str] = {}  # of the calls that are being retracted
        self.unread: set[str] = set()  # the reasons that the script has not been told
        self._outbound, self._servers, self._end = outbound, servers, end
        self._unanswered: dict[Channel, int] = {}

    def hear(self, channel: Channel, entry: wire.Entry) -> None:
        if entry.kind == wire.DISPUTED:
            self.reasons.setdefault(channel, str(entry.body, errors="replace"))
            channel.results_unheard = 0
            return
        self._unanswered[channel] -= 1
        if not self._unanswered[channel]:
            del self._unanswered[channel]
            self.unread.add(reason := self.reasons.pop(channel))
            log.debug("%s", reason)
            self._end(channel, MismatchError(reason))

    def advance(self) -> None:
        for channel in self.reasons.keys() - self._unanswered.keys():
            if self._outbound.recall(channel):
                channel.relay, self._unanswered[channel] = None, self._servers
                name = channel.name.encode(errors="replace")
                for server in range(self._servers):
                    entry = wire.header(wire.RETRACT, len(name), channel.tensor) + name
                    self._outbound.send(server, entry)
