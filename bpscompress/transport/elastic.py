"""The membership of a job whose workers come and go, without I/O.

Such a job is a series of formations. Within one, workers can only drop out, and the servers then
end their rounds without them. At a point that they agree on, the workers ask to regroup. Once all
have, the next formation starts, with the newcomers that are ready and with ranks that have no gap.

    unseated --the job starts-----------------------------> training <--> regrouping
        '--it runs already--> new --applies--> applying --------^             ^
    a worker that comes back with its state: applying, or else if all others are ---'

A newcomer first gets its state from a donor, in letters that pass through here.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from .._log import counted
from ..settings import Cluster
from .control import Control
from .members import Member
from .membership import Outbox
from .seating import Seating

_RETURNING_SECONDS = 5.0  # how long those who have come back wait for the next of them


@dataclass(frozen=True)
class _Regrouping:
    admits: Sequence[int] = ()  # the feeds that it has brought to their end
    takes_newcomers: bool = True
    occasion: str = ""


@dataclass
class _Application:
    wishes: object
    donor: Member | None = None
    feed: int = 0


class ElasticMembership(Seating):
    def __init__(self, cluster: Cluster, least: int, patience: float) -> None:
        """With `least` workers or more it starts, when no other has come for `patience` seconds."""
        super().__init__(cluster)
        self.least, self._patience = least, patience
        self._seats = cluster.workers  # without `serve`, the first worker tells
        self._training: set[Member] = set()
        self._regrouping: dict[Member, _Regrouping] = {}
        self._applications: dict[Member, _Application] = {}
        self._donors: set[Member] = set()  # those that are in a block which can take newcomers
        self._has_completed = False  # a worker of this formation has come to its script's end
        self._expected = 0  # the number of workers that may be on their way back
        self._feeds = self._formations = 0
        self._now = self._last_arrival = 0.0

    @property
    def lr_file(self) -> object:
        """It would make rank 0 special."""
        return None

    def tick(self, now: float) -> Outbox:
        self._now = now
        return [] if self._abort or self.finished else self._regroup()

    def missing(self) -> str:
        if self._training or self.finished:
            return ""
        if self._regrouping:
            takes = any(each.takes_newcomers for each in self._regrouping.values())
            wanted, present = self.least * takes, len(self._regrouping) + len(self._applications)
        else:
            wanted = max(self._seats, self.least)
            present = sum(each.seat is None for each in self._workers)
        workers = [f"{wanted - present} of {counted(wanted, 'worker')}"] * (wanted > present)
        return " and ".join(workers + self._missing_servers(self._source_of_servers))

    def state_of(self, member: Member) -> str:
        if member in self._training:
            return "training"
        return "joining" if self._training and member not in self._regrouping else "waiting"

    def _welcome(self, member: Member) -> Outbox:
        request, outbox = member.request, Outbox()
        self._last_arrival = self._now
        if not member.is_worker:
            return self._regroup()
        if self._seats == 0 and not request.is_served:
            self._seats = request.size
        for twin in [x for x in self._workers if x is not member]:
            if request.launch and twin.request.ticket == request.ticket:
                outbox += self.lose(twin.peer, "has started over")
        if request.former_size and not self._training:
            self._expected = max(self._expected, request.former_size)
            self._regrouping[member] = _Regrouping()
            self._seat([member])
        return outbox + self._regroup()

    def _hear(self, member: Member, message: Control) -> Outbox:
        match message:
            case {"type": "letter", "to": int(seat)}:
                letter = message | {"from": member.seat}
                return [(each.peer, letter) for each in self._workers if each.seat == seat]
            case {"type": "donor", "is_open": bool(is_open)} if member.is_worker:
                (self._donors.add if is_open else self._donors.discard)(member)
                return self._match_donors()
            case {"type": "apply"} if member.is_worker and member.seat is not None:
                if member not in self._training and member not in self._regrouping:
                    self._applications[member] = _Application(message["wishes"])
                return self._regroup() + self._match_donors()
            case {"type": "regroup"} if member in self._training:
                admits = [int(feed) for feed in message["admits"]]
                asked = admits, bool(message["takes_newcomers"]), str(message["occasion"])
                self._regrouping[member] = _Regrouping(*asked)
                return self._release(member, "") + self._regroup()
            case {"type": "leave"} if member.is_worker:
                del self.members[member.peer]
                is_early = bool(message.get("is_early"))
                self._has_completed |= member in self._training and not is_early
                reason = f"{member.label} has left" * is_early
                return [(member.peer, {"type": "stop"}), *self._go_on_without(member, reason)]
        return super()._hear(member, message)

    def _hear_failure(self, member: Member, reason: str, lost: bool) -> Outbox:
        """A server also reports what is wrong with the job as a whole, as when workers disagree."""
        if member.is_worker or lost:
            return self._dismiss(member, reason, lost)
        return self.fail(reason)

    def _go_on_without(self, member: Member, reason: str) -> Outbox:
        if self._abort or self.finished:
            return []
        self.news += [reason] * bool(reason)
        if not member.is_worker:
            interruption = {"type": "interrupt", "reason": reason}
            return [(each.peer, interruption) for each in self._training]
        self._donors.discard(member)
        self._regrouping.pop(member, None)
        outbox = self._withdraw(member) + self._release(member, reason)
        if not (self._training or self._regrouping):
            return outbox + (self._finish() if self._has_completed else self._lose_state())
        return outbox + self._regroup() + self._match_donors()

    def _release(self, member: Member, reason: str) -> Outbox:
        """It takes no further part in this formation, and the others should regroup."""
        if member not in self._training:
            return []
        self._training.remove(member)
        left = len(self._training) + len(self._regrouping)
        news = {"type": "changed", "who": member.label, "reason": reason, "workers": left}
        outbox = [(each.peer, news) for each in self._training]
        return outbox + [(x.peer, {"type": "gone", "rank": member.rank}) for x in self._servers]

    def _lose_state(self) -> Outbox:
        """No worker has the weights. The job waits as it did at first, and some may come back."""
        self._last_arrival, self._expected = self._now, 0
        return self._regroup() + self._match_donors()

    def _withdraw(self, member: Member) -> Outbox:
        found = self._applications.pop(member, None)
        return _end_of_feed(found) if found else []

    def _match_donors(self) -> Outbox:
        outbox = Outbox()
        for member, application in self._applications.items():
            if application.donor in self._donors:
                continue
            outbox += _end_of_feed(application)
            busy = [each.donor for each in self._applications.values()]
            if donors := self._donors & self._training:
                application.donor = min(donors, key=lambda x: (busy.count(x), x.seat))
                application.feed = self._feeds = self._feeds + 1
                feed = {"type": "feed", "feed": self._feeds, "to": member.seat}
                outbox.append((application.donor.peer, feed | {"wishes": application.wishes}))
        return outbox

    def _regroup(self) -> Outbox:
        """Seats the newcomers, and starts the next formation if it can."""
        outbox = Outbox()
        if not self._training:
            for each in [x for x in self._applications if x.request.former_size]:
                outbox += self._withdraw(each)
                self._regrouping[each] = _Regrouping()
        outbox += self._seat_newcomers()
        if self._training or len(self._servers) < self._server_count:
            return outbox
        workers = self._next_workers() if self._regrouping else self._first_workers()
        return outbox + (self._form(workers) if workers else [])

    def _seat_newcomers(self) -> Outbox:
        outbox = Outbox()
        has_begun = self._training or self._regrouping
        unseated = (each for each in self._workers if each.seat is None)
        for each in self._seat([x for x in unseated if has_begun or x.request.is_late]):
            assert each.seat is not None
            size = max(self._seats, each.seat + 1)
            seated = {"type": "seated", "label": each.label, "seat": each.seat, "size": size}
            outbox.append((each.peer, seated | {"least": self.least}))
        return outbox

    def _first_workers(self) -> list[Member]:
        """A newcomer may have skipped its script's checkpoint, so it must never begin a job."""
        ready = [each for each in self._workers if each.seat is None]
        has_waited = self._now - self._last_arrival > self._patience
        return ready if len(ready) >= max(self.least, 0 if has_waited else self._seats) else []

    def _next_workers(self) -> list[Member]:
        workers, asked = [*self._regrouping], self._regrouping.values()
        if len(workers) < self._expected and self._now - self._last_arrival < _RETURNING_SECONDS:
            return []
        if not any(each.takes_newcomers for each in asked):
            return workers
        fed = {feed for each in asked for feed in each.admits}
        ready = [x for x, each in self._applications.items() if each.feed in fed and each.donor]
        if len(workers) + len(ready) < self.least:  # nobody trains, so there is none to hold up
            ready = [*self._applications]
        return workers + ready if len(workers) + len(ready) >= self.least else []

    def _form(self, workers: list[Member]) -> Outbox:
        occasions = {each.occasion for each in self._regrouping.values()}
        self._formations += 1
        more: Control = {"formation": self._formations, "is_afresh": not self._regrouping}
        more["occasion"] = occasions.pop() if len(occasions) == 1 else ""
        workers = self._seat(workers)
        if self._formations > 1 and {*workers} != {*self._ranked.values()}:
            joined = [f"{x.label} has joined" for x in workers if x not in self._ranked.values()]
            self.news += [*joined, f"the job goes on with {counted(len(workers), 'worker')}"]
        self._training, self._regrouping = set(workers), {}
        self._has_completed, self._expected = False, 0
        outbox = [word for each in workers for word in self._withdraw(each)]
        return outbox + self._start(workers, more) + self._match_donors()


def _end_of_feed(application: _Application) -> Outbox:
    donor, application.donor = application.donor, None
    return [(donor.peer, {"type": "unfeed", "feed": application.feed})] if donor else []
