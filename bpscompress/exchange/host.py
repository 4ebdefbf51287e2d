"""The pipeline's dealings with the other workers on its host. Only its thread uses this."""

import json
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial

from ..settings import RankInfo
from ..transport.host import HostLink
from ..transport.link import Bytes, room
from . import wire
from .channel import Channel, Channels
from .members import members_of, prefix_of
from .operations import Sum
from .outbound import Outbound
from .relays import Part, Relay, relay_for
from .tasks import Tasks

_PART, _RESULT, _FAREWELL = range(3)
# The kind, a part's flags, the tensor, the partition, the sequence, the epoch and a part's scale.
_HEADER = struct.Struct("<BBxxIIIQd")
_Key = tuple[int, int, int]  # a call's tensor, sequence and epoch


class Host:
    def __init__(
        self,
        link: HostLink,
        ranks: Sequence[int],
        rank_info: RankInfo,
        channels: Channels,
        outbound: Outbound,
        tasks: Tasks,
        decode: Callable[[Channel, int, memoryview], None],
    ) -> None:
        self.link, self._ranks, self._rank, self._size = link, ranks, rank_info.rank, rank_info.size
        self._channels, self._outbound, self._tasks, self._decode = (
            channels,
            outbound,
            tasks,
            decode,
        )
        self._epoch = 0  # counts the withdrawals, which make the parts on their way void
        self._parts: dict[_Key, dict[int, dict[int, Part]]] = {}
        self._farewells: dict[int, list[list[int]]] = {}  # by rank, the calls that it had begun
        self._members = cache(self._find_members)
        link.start(lambda rank, message: tasks.post(partial(self._receive, rank, message)))

    def members(self, name: str) -> Sequence[int]:
        """Those that send one payload for the name. Any thread may call this."""
        return self._members(prefix_of(name))

    def relay_for(self, channel: Channel) -> Relay | None:
        operation = channel.queue[0]
        if isinstance(operation, Sum) and operation.stays_on_host:
            return relay_for(operation, members_of(channel.name, self._size), self._rank)
        members = self.members(channel.name)
        return relay_for(operation, members, self._rank) if len(members) > 1 else None

    def begin(self, channel: Channel, relay: Relay) -> None:
        relay.parts = self._parts.setdefault(self._key(channel), {})
        for index, carrier in enumerate(relay.carriers):
            if carrier != self._rank and (part := relay.part(index)):
                self._send(carrier, _PART, channel, index, *part)
            if index in relay.waiting:
                self._push_if_ready(channel, relay, index)
            elif not relay.stays_on_host:
                self._outbound.add(channel, index, index + 1)

    def end(self, channel: Channel) -> None:
        self._parts.pop(self._key(channel), None)
        channel.relay = None

    def take_result(self, channel: Channel, index: int, payload: memoryview) -> None:
        """A server's, which is empty unless this worker carries the partition."""
        relay = channel.relay
        assert relay is not None
        if not relay.carries(index):
            self._half_done(channel, relay, index, None)
            return
        for rank in (rank for rank in relay.members if rank != self._rank):
            self._send(rank, _RESULT, channel, index, 0.0, 0, [payload])
        self._decode(channel, index, payload)

    def begin_epoch(self) -> None:
        """All workers have ended their common calls, or will, and have taken the others out."""
        self._epoch += 1
        self._parts = {key: parts for key, parts in self._parts.items() if key[2] >= self._epoch}

    def compare_signatures(self, waiting_since: float) -> None:
        """A carrier may wait for a part that never comes, because its peer has made another kind
        of call. The server has that one's push, and can tell."""
        for channel in self._channels.busy:
            relay = channel.relay
            if (
                relay
                and 0 in relay.waiting
                and not relay.stays_on_host
                and channel.since < waiting_since
            ):
                entry = wire.header(wire.CHECK, 0, channel.tensor, 0, channel.sequence)
                self._outbound.send(channel.servers[0], entry)

    def say_farewell(self) -> None:
        """This worker will begin no further call."""
        begun = [(each.tensor, each.sequence) for each in self._channels.busy if each.relay]
        for rank in (rank for rank in self._ranks if rank != self._rank):
            self.link.send(rank, _HEADER.pack(_FAREWELL, *[0] * 6), json.dumps(begun).encode())

    def deserter(self, channel: Channel) -> int | None:
        """A worker that the call needs, and that is leaving without having made it."""
        for rank, begun in self._farewells.items():
            relay, is_absent = channel.relay, [channel.tensor, channel.sequence] not in begun
            if relay and rank in relay.members and is_absent and relay.lacks_any_from(rank):
                return rank
        return None

    @property
    def has_farewells(self) -> bool:
        return bool(self._farewells)

    def _find_members(self, prefix: str) -> Sequence[int]:
        everyone = members_of(prefix, self._size)
        here = [rank for rank in self._ranks if rank in everyone]
        return here if len(here) < len(everyone) else [self._rank]

    def _key(self, channel: Channel) -> _Key:
        return channel.tensor, channel.sequence, self._epoch

    def _send(
        self,
        rank: int,
        kind: int,
        channel: Channel,
        index: int,
        scale: float,
        flags: int,
        pieces: Sequence[Bytes],
    ) -> None:
        tensor, sequence, epoch = self._key(channel)
        header = _HEADER.pack(kind, flags, tensor, index, sequence, epoch, scale)
        self.link.send(rank, header, *pieces)

    def _receive(self, rank: int, message: memoryview) -> None:
        kind, flags, tensor, index, sequence, epoch, scale = _HEADER.unpack_from(message)
        body, channel = message[_HEADER.size :], self._channels.by_tensor.get(tensor)
        relay = channel.relay if channel and channel.sequence == sequence else None
        if kind == _FAREWELL:
            self._farewells[rank] = json.loads(bytes(body))
        elif kind == _PART and epoch >= self._epoch:
            parts = self._parts.setdefault((tensor, sequence, epoch), {})
            parts.setdefault(index, {})[rank] = Part(scale, flags, [body])
            if channel and relay and index in relay.waiting:
                self._push_if_ready(channel, relay, index)
        elif kind == _RESULT and channel and relay:
            relay.unanswered.remove(index)
            self._half_done(channel, relay, index, body)

    def _push_if_ready(self, channel: Channel, relay: Relay, index: int) -> None:
        if not relay.is_ready(index):
            return
        relay.waiting.remove(index)
        if not relay.stays_on_host:
            self._outbound.add(channel, index, index + 1)
            return
        result = room(relay.push_size(index))
        encode = partial(relay.encode, index, result)
        self._tasks.run(
            relay.cost(index), encode, lambda _: self.take_result(channel, index, result)
        )

    def _half_done(
        self, channel: Channel, relay: Relay, index: int, payload: memoryview | None
    ) -> None:
        if index not in relay.half_done and not relay.stays_on_host:
            relay.half_done[index] = payload
            return
        first = relay.half_done.pop(index, None)
        result = payload if first is None else first
        assert result is not None
        relay.finish(index)
        self._decode(channel, index, result)
