"""A stretch of a script in which workers may come and go, whatever algorithm runs in it.

Every formation begins with the workers comparing their state, and those that differ taking the
latest. That one step covers a newcomer, a worker that has gone wrong, and a server's restart.
"""

import hashlib
import signal
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from types import FrameType
from typing import Any, NamedTuple, NoReturn, Protocol

from .._errors import ConfigError
from .._log import listed, log
from ..transport.crew import Feed, Regrouping
from ..transport.link import Interrupted, JobOver
from ..transport.mail import Mail
from .job import Job
from .parcels import Parcel, Unwrapper, wrapped

_NAME = "regroup()"
_CAUGHT_UP_BYTES = 256 << 10
_TERMINATED = 128 + signal.SIGTERM


class Need(Enum):
    """Why a worker takes another's state."""

    NEW = auto()  # it has none that is of any use
    BEHIND = auto()  # by a round that was interrupted
    WRONG = auto()


class Keeper(Protocol):
    """The algorithm's part."""

    facts: dict[str, str]  # which must be the same on all workers
    has_journal: bool  # without one, a newcomer gets its state while the others wait

    def digest(self) -> object:
        """Of the state that all workers have in common."""

    def clock(self) -> Any:
        """Little data that all workers hear of each other's, when they regroup."""

    def wishes(self) -> object:
        """Tells a donor what this worker has already. It must suit JSON."""

    def parcel(self, wishes: Any, need: Need) -> Parcel: ...

    def take(self, parcel: Parcel, need: Need) -> None:
        """Also gets each parcel that the donor has passed to `Block.journal` since."""

    def begin(self, clocks: Sequence[Any], was_interrupted: bool) -> None:
        """All workers have the same state. It may make calls together with them."""


class _Standing(NamedTuple):
    seat: int
    version: int
    digest: str
    has_begun: bool
    was_interrupted: bool
    wishes: object
    clock: object


@dataclass
class _Feeding:
    snapshot_bytes: int
    journal_bytes: int = 0
    recent_bytes: int = 0  # of the journal, since the last vote
    is_ready: bool = False  # to take part


@dataclass
class _Following:
    mail: Mail  # another scheduler counts its feeds from 1 again
    feed: int
    unwrapper: Unwrapper
    has_snapshot: bool = False


class Block:
    def __init__(self, job: Job, keeper: Keeper) -> None:
        assert job.engine.formations is not None
        self._job, self._keeper, self._formations = job, keeper, job.engine.formations
        self._crew, self._trusted = self._formations.crew, job.engine.trusts_peers
        self._feedings: dict[Feed, _Feeding] = {}
        self._following: _Following | None = None
        self._has_begun = self._is_waiting = self._was_interrupted = False
        self.is_leaving = False  # it has had SIGTERM

    def open(self) -> None:
        """Returns once this worker has the same state as all others."""
        formations = self._formations
        if formations.regroup_block:
            raise ConfigError(
                "where workers come and go, only one LocalSteps or elastic.run can be open at once"
            )
        formations.regroup_block, formations.has_had_block = self._regroup_for, True
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_sigterm)
        try:
            self._settle(Regrouping() if self._job.engine.pipeline.is_interrupted else None)
        except BaseException:
            self.close()
            raise
        self._crew.offer_state(True)

    def close(self) -> None:
        self._formations.regroup_block, self._formations.forgives_calls = None, False
        self._crew.offer_state(False)
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def wants_to_regroup(self) -> bool:
        """For a vote. A newcomer is ready once it has nearly all, or if it never would while the
        others train."""
        for feed, each in self._feedings.items():
            backlog = self._crew.mail.backlog(feed.seat, feed.number)
            is_near = backlog <= _CAUGHT_UP_BYTES + each.recent_bytes
            is_hopeless = each.journal_bytes > each.snapshot_bytes + _CAUGHT_UP_BYTES
            each.is_ready, each.recent_bytes = each.is_ready or is_near or is_hopeless, 0
        return self._crew.has_changed or bool(self._admitted())

    def feed_newcomers(self) -> None:
        """Starts to send them the state as it is now."""
        feeds = list(self._crew.feeds.values())
        self._feedings = {feed: x for feed, x in self._feedings.items() if feed in feeds}
        for feed in (each for each in feeds if each not in self._feedings):
            self._feedings[feed] = _Feeding(
                self._send(feed.seat, feed.number, feed.wishes, Need.NEW)
            )

    def journal(self, parcel: Parcel) -> None:
        """The common state has changed, in a way that a newcomer can follow from this."""
        self.advance()
        letters = [*wrapped(parcel, self._trusted)] if self._feedings else []
        for feed, feeding in self._feedings.items():
            self._crew.post(feed.seat, feed.number, letters)
            feeding.journal_bytes += (size := sum(map(len, letters)))
            feeding.recent_bytes += size

    def advance(self) -> None:
        self._formations.version += 1

    def regroup(self, is_training: bool = True, occasion: str = "") -> bool:
        """Returns whether all workers have come for the same occasion."""
        self._settle(Regrouping(self._admitted(), is_training, occasion))
        return self._crew.occasion == occasion

    def see_off(self, leaving: list[int], present: int, share: Callable[[int, int], None]) -> None:
        """All workers call this with the ranks that have had SIGTERM, which exit here. `share`
        takes one of those and the number of workers, and passes its residual to the others."""
        for done, rank in enumerate(leaving if len(leaving) < present else ()):
            share(rank, present - done)
        if self._job.rank in leaving:
            self._leave(present - len(leaving))

    def _leave(self, others: int) -> NoReturn:
        self._formations.leaves_early = True
        self._job.engine.pipeline.interrupt("this worker has left the job on SIGTERM")
        self._crew.leave(is_early=True)
        if others:
            log.info("worker %d has handed in its residual on SIGTERM, and leaves", self._crew.seat)
        raise SystemExit(0 if others else _TERMINATED)

    def _regroup_for(self, occasion: str) -> None:
        self._settle(Regrouping(takes_newcomers=False, occasion=occasion))

    def _on_sigterm(self, _number: int, _frame: FrameType | None) -> None:
        if self.is_leaving or self._is_waiting:
            self._formations.leaves_early = True
            raise SystemExit(_TERMINATED)
        self.is_leaving = True

    def _admitted(self) -> list[Feed]:
        feeds = list(self._crew.feeds.values())
        if not self._keeper.has_journal:
            return feeds
        return [feed for feed, each in self._feedings.items() if each.is_ready and feed in feeds]

    def _settle(self, asked: Regrouping | None) -> None:
        engine = self._job.engine
        with self._formations.in_earnest():
            while True:
                try:
                    if asked:
                        self._regroup(asked._replace(wishes=self._keeper.wishes(), read=self._read))
                    self._agree()
                    return
                except Interrupted as cause:
                    log.debug("regrouping again: %s", cause)
                    engine.pipeline.interrupt(str(cause))
                    asked = asked or Regrouping()

    def _regroup(self, asked: Regrouping) -> None:
        engine = self._job.engine
        if engine.pipeline.is_interrupted and not self._formations.awaits_state:
            self._was_interrupted = True
            log.warning("%s. The workers will regroup", engine.pipeline.failure)
        if self.is_leaving and (engine.pipeline.is_interrupted or self._crew.shortage):
            self._leave(0)  # its next round may never come
        self._is_waiting = True
        try:
            engine.regroup(asked)
        except JobOver as ending:
            log.info("%s", ending)
            raise SystemExit(0) from None
        finally:
            self._is_waiting = False

    def _read(self, feed: int, letter: bytes) -> None:
        own = self._following
        if own is None or own.mail is not self._crew.mail or feed > own.feed:
            own = self._following = _Following(self._crew.mail, feed, Unwrapper(self._trusted))
        if feed == own.feed and (parcel := own.unwrapper.add(letter)):
            if "facts" in parcel:
                self._check_facts(parcel["facts"])
            elif "version" in parcel:
                own.has_snapshot = parcel["version"] >= self._formations.version
                if own.has_snapshot:  # or else this worker is ahead, and the others will follow
                    self._take(parcel, Need.NEW)
            elif own.has_snapshot:
                self._keeper.take(parcel, Need.NEW)
                self.advance()

    def _agree(self) -> None:
        for attempt in range(2):
            everyone = self._gather()
            own, best = everyone[self._job.rank], _best_of(everyone)
            if best.version < 0:
                self._job.engine.fail("cannot start, since all that had the weights have gone")
            donors = [each for each in everyone if each.digest == best.digest]
            if not (needy := [each for each in everyone if each not in donors]):
                self._formations.version = best.version
                was_interrupted = any(each.was_interrupted for each in everyone)
                self._keeper.begin([each.clock for each in everyone], was_interrupted)
                self._has_begun, self._was_interrupted = True, False
                return
            if attempt and own in needy:
                self._job.engine.fail("still differs from the others after it has got their state")
            if attempt == 0:
                self._pass_on(own, best, donors, needy)
        raise Interrupted("a worker differs from the others")

    def _gather(self) -> list[_Standing]:
        keeper = self._keeper
        digest = repr((sorted(keeper.facts.items()), keeper.digest()))
        flags = self._has_begun, self._was_interrupted
        own = (
            self._crew.seat,
            self._formations.version,
            hashlib.sha256(digest.encode()).hexdigest()[:32],
            *flags,
        )
        found = self._job.allgather_object((*own, keeper.wishes(), keeper.clock()), _NAME)
        if len(found) < self._job.size:
            raise Interrupted("a worker has dropped out")
        return [_Standing(*each) for each in found]

    def _pass_on(
        self, own: _Standing, best: _Standing, donors: list[_Standing], needy: list[_Standing]
    ) -> None:
        series = -self._crew.formation
        for number, each in enumerate(needy):
            need = _need_of(each, best)
            if need is Need.WRONG:
                log.warning(
                    "the agreed weights of worker %d differ, so it gets those of worker%s %s",
                    each.seat,
                    "s" * (len(donors) > 1),
                    listed(x.seat for x in donors),
                )
            if own is donors[number % len(donors)]:
                self._send(each.seat, series, each.wishes, need)
        if own in needy:
            unwrapper = Unwrapper(self._trusted)
            letters = self._crew.letters(series, self._job.engine.check)
            parcels = filter(None, map(unwrapper.add, letters))
            self._check_facts(next(parcels)["facts"])
            self._take(next(parcels), _need_of(own, best))

    def _send(self, seat: int, series: int, wishes: object, need: Need) -> int:
        """Returns the number of bytes."""
        state = {"version": self._formations.version} | self._keeper.parcel(wishes, need)
        parcels = {"facts": dict(self._keeper.facts)}, state
        letters = [letter for each in parcels for letter in wrapped(each, self._trusted)]
        self._crew.post(seat, series, letters)
        return sum(map(len, letters))

    def _take(self, parcel: Parcel, need: Need) -> None:
        self._keeper.take(parcel, need)
        self._formations.version = parcel["version"]
        self._feedings.clear()  # its own newcomers must start over

    def _check_facts(self, theirs: Mapping[str, str]) -> None:
        own = self._keeper.facts
        differences = [
            f"{key} is {own.get(key, 'missing')} here and {theirs.get(key, 'missing')} there"
            for key in {**own, **theirs}
            if own.get(key) != theirs.get(key)
        ]
        if differences:
            self._formations.leaves_early = True
            raise ConfigError(f"this worker differs from the others: {listed(differences, 3)}")


def _best_of(everyone: Sequence[_Standing]) -> _Standing:
    """The latest state. Of several, the one that most have, but at the start that of rank 0."""
    version = max(each.version for each in everyone)
    latest = [each for each in everyone if each.version == version]
    votes = Counter(each.digest for each in latest if each.has_begun)
    return max(latest, key=lambda each: votes[each.digest])


def _need_of(worker: _Standing, best: _Standing) -> Need:
    if not worker.has_begun:
        return Need.NEW
    return Need.BEHIND if worker.version < best.version else Need.WRONG
