"""The membership of a job in which the scheduler gives out the ranks, without I/O."""

from collections.abc import Iterable, Sequence
from itertools import count

from .._log import counted
from .members import Member
from .membership import Membership, Outbox, refused


class Seating(Membership):
    """Until the job starts, members may come and go."""

    def missing(self) -> str:
        if self.running:
            return ""
        absent = self._wanted - len(self._workers)
        workers = [f"{absent} of {counted(self._wanted, 'worker')}"] * (absent > 0)
        return " and ".join(workers + self._missing_servers(self._source_of_servers))

    @property
    def _wanted(self) -> int:
        """The number of workers that the job starts with."""
        return self._cluster.workers

    @property
    def _source_of_servers(self) -> str:
        return "--servers" if self._cluster.is_served else "DMLC_NUM_SERVER"

    def _admit(self, member: Member) -> Outbox:
        if objection := self._misfit(member.request) or self._lack_of_room(member):
            return refused(member.peer, objection)
        if not member.is_worker:
            member.seat = lowest_free(each.seat for each in self._servers)
        self.members[member.peer] = member
        outbox = self._welcome(member)
        if any(peer == member.peer for peer, _ in outbox):
            return outbox
        return [*outbox, (member.peer, {"type": "waiting", "missing": self.missing()})]

    def _lack_of_room(self, member: Member) -> str | None:
        if not member.is_worker:
            is_full = len(self._servers) == self._server_count
            limit = f"{counted(self._server_count, 'server')} ({self._source_of_servers})"
            return f"{member.label} is one too many: the job has its {limit}" if is_full else None
        launches = {x.request.launch: x.request.local_size for x in (*self._workers, member)}
        if self.least or not (self.running or sum(launches.values()) > self._wanted):
            return None
        if self.running:
            return (
                f"the job is running with its {counted(self._wanted, 'worker')}. Others can join a "
                "running job only if it was served with --min-workers"
            )
        room = self._wanted - sum(launches.values()) + member.request.local_size
        return (
            f"-n is {member.request.local_size} on {member.request.host}, but the job has room "
            f"for {counted(room, 'more worker')} (--workers {self._wanted})"
        )

    def _welcome(self, member: Member) -> Outbox:
        if self.missing():
            return []
        return self._start(self._seat(self._workers))

    def _hear_failure(self, member: Member, reason: str, lost: bool) -> Outbox:
        if self.running:
            return self.fail(reason, lost)
        return self._dismiss(member, reason, lost)

    def _dismiss(self, member: Member, reason: str, lost: bool) -> Outbox:
        del self.members[member.peer]
        farewell: Outbox = [(member.peer, {"type": "abort", "reason": reason, "lost": lost})]
        return farewell + self._go_on_without(member, reason)

    def _go_on_without(self, member: Member, reason: str) -> Outbox:
        if self.running:
            return self.fail(reason, lost=True)
        self.news.append(reason)
        return []

    def _seat(self, workers: Sequence[Member]) -> list[Member]:
        """Gives seats to those that have none, and returns all in the order of their ranks.

        A worker's rank is its seat, unless the job has shrunk below that. So a script that chose
        its data by its rank can go on, and one that comes in another's place gets that one's data.
        """
        launches = [*dict.fromkeys(each.request.launch for each in workers)]
        order = {launch: number for number, launch in enumerate(launches)}
        taken = {each.seat for each in self._workers}
        for each in (x for x in workers if x.seat is None):
            has_wish = each.request.is_late or not each.request.is_served
            if has_wish and each.request.rank not in taken:
                each.seat = each.request.rank
                taken.add(each.seat)
        free = (seat for seat in count() if seat not in taken)
        for each in sorted(workers, key=lambda x: (order[x.request.launch], x.request.local_rank)):
            each.seat = next(free) if each.seat is None else each.seat
        by_seat = {each.seat or 0: each for each in workers}
        beyond = (by_seat[seat] for seat in sorted(by_seat) if seat >= len(workers))
        return [by_seat.get(rank) or next(beyond) for rank in range(len(workers))]

    def _machines_of(self, workers: Sequence[Member]) -> list[int]:
        numbers: dict[str, int] = {}
        return [numbers.setdefault(each.request.launch, len(numbers)) for each in workers]


def lowest_free(taken: Iterable[int | None]) -> int:
    seats = set(taken)
    return next(seat for seat in count() if seat not in seats)
