"""A worker's place in a job whose workers come and go. `elastic.py` has the scheduler's side.

Each formation has a link of its own. The conversation with the scheduler outlasts them: the
pipeline's thread drives it while there is a link, and the caller of `regroup` in between.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from .._errors import JobError
from .._log import counted, log
from ..settings import Cluster, Settings
from .control import Control
from .link import Interrupted, Message, PeerLost
from .mail import Mail
from .placement import Placement
from .progress import Progress
from .scheduler_client import SchedulerClient
from .worker import ZmqWorkerLink

BLOCKS = "LocalSteps or bps.elastic.run"
_NOT_ADMITTED = (
    "this worker has joined a running job, and takes part only once it has the weights. "
    f"The others are past this call, so make it inside {BLOCKS}"
)


@dataclass(frozen=True, eq=False)
class Feed:
    """The letters that bring one newcomer up to date."""

    number: int  # their series. A later feed has a higher one
    seat: int
    wishes: object


class Regrouping(NamedTuple):
    admits: Iterable[Feed] = ()
    takes_newcomers: bool = True  # if any worker does, all wait for them when they are too few
    occasion: str = ""
    # These two serve a worker that has to apply, because the job has gone on without it.
    wishes: object = None
    read: Callable[[int, bytes], None] = lambda feed, letter: None


class Crew:
    def __init__(
        self, settings: Settings, cluster: Cluster, scheduler: SchedulerClient, answer: Control
    ) -> None:
        """`answer` is the scheduler's to this worker's joining."""
        self.settings, self.cluster, self.scheduler = settings, cluster, scheduler
        self.progress, self.mail = Progress(), Mail()
        self.least: int = answer["least"]
        self.seat: int = answer["seat"]
        self.is_late = answer["type"] == "seated"  # the job was running when it came
        self.formation = 0
        self.occasion = ""  # that of the last regrouping, if all workers gave the same
        self.has_changed = False  # a worker has dropped out of this formation
        self.shortage: str | None = None  # how the workers have come to be too few
        self.feeds: dict[int, Feed] = {}  # those that this worker is to send
        self._to_tell: deque[Control] = deque()
        self._size = 0  # of its last formation
        self._is_placed = self._is_donor = False

    def first_link(self, answer: Control) -> "FormationLink":
        """A newcomer's is interrupted from the beginning."""
        if self.is_late:
            return self._stand_in(answer["size"], answer["label"], _NOT_ADMITTED)
        try:
            return self._enter(answer)
        except Interrupted as cause:
            return self._stand_in(answer["size"], answer["label"], str(cause))

    def regroup(self, asked: Regrouping) -> "FormationLink":
        """Follows the end of the last link, and returns once the next formation has started."""
        deadline = time.monotonic() + self.settings.timeout
        while True:
            try:
                return self._enter(self._next_start(asked))
            except PeerLost as cause:
                is_passing = isinstance(cause, Interrupted) or self.scheduler.is_cut_off
                if not is_passing or time.monotonic() > deadline:
                    raise
                log.warning("%s", cause)

    def offer_state(self, is_open: bool) -> None:
        """Whether this worker would bring newcomers up to date."""
        self._is_donor = is_open
        self._to_tell.append({"type": "donor", "is_open": is_open})
        self.scheduler.sockets.wake()

    def post(self, seat: int, series: int, letters: Iterable[bytes]) -> None:
        self.mail.post(seat, series, letters)
        self.scheduler.sockets.wake()

    def letters(self, series: int, check: Callable[[], None]) -> Iterator[bytes]:
        """Those of this formation, as they come. `check` raises once they cannot."""
        while True:
            while self.mail.arrived:
                found, letter = self.mail.arrived.popleft()
                if found == series:
                    yield letter
            check()
            if self.has_changed:
                raise Interrupted("a worker has dropped out")
            time.sleep(0.005)

    def leave(self, is_early: bool) -> None:
        """One that leaves `is_early` does not mean that the training is over."""
        try:
            if self.scheduler.failure is None:
                self.scheduler.leave(is_early)  # which does nothing the second time
        except JobError:
            if not self.scheduler.is_cut_off:
                raise
        finally:
            self.scheduler.close()

    def drive(self, ready: dict[object, int], until: str = "") -> list[Control]:
        """Sends and reads. It stops at a message of the kind `until`, and leaves the rest."""
        try:
            messages = self.scheduler.read(ready, until)
        except PeerLost as cause:
            raise Interrupted(*cause.args) if self.scheduler.is_cut_off else cause from None
        for message in messages:
            self._hear(message)
        while self._to_tell:
            self.scheduler.send(self._to_tell.popleft())
        for part in self.mail.parts():
            self.scheduler.send(part)
        return messages

    def _hear(self, message: Control) -> None:
        match message["type"]:
            case "letter":
                self._to_tell += self.mail.hear(message)
            case "feed":
                self.feeds[message["feed"]] = Feed(
                    message["feed"], message["to"], message["wishes"]
                )
            case "unfeed":
                self.feeds.pop(message["feed"], None)
                self.mail.keep_only([*self.feeds, -self.formation])
            case "changed":
                self.has_changed, reason = True, message["reason"]
                if reason:
                    log.warning("%s. That leaves %s", reason, counted(message["workers"], "worker"))
                if message["workers"] < self.least:
                    self.shortage = reason or f"{message['who']} has left"

    def _next_start(self, asked: Regrouping) -> Control:
        if self.scheduler.is_cut_off and (answer := self._call_again())["type"] == "start":
            return answer
        if self._is_placed:
            admits = [each for each in asked.admits if self.feeds.get(each.number) is each]
            while not all(self.mail.is_sent(each.seat, each.number) for each in admits):
                self.drive(self.scheduler.sockets.wait(0.25))
            request: Control = {"type": "regroup", "admits": [each.number for each in admits]}
            self.scheduler.send(
                request | {"takes_newcomers": asked.takes_newcomers, "occasion": asked.occasion}
            )
        else:
            log.info("worker %d has joined a running job, and waits for the weights", self.seat)
            self.scheduler.send({"type": "apply", "wishes": asked.wishes})
        self._is_placed = False
        self.scheduler.begin_wait()
        while True:
            messages = self.drive(self.scheduler.sockets.wait(0.25), until="start")
            while self.mail.arrived:
                series, letter = self.mail.arrived.popleft()
                if series > 0:
                    asked.read(series, letter)
            if start := self.scheduler.answer_among(messages, ("start",)):
                return start

    def _call_again(self) -> Control:
        earlier = self.scheduler.introduction
        self.scheduler.close()
        self.scheduler = SchedulerClient(self.settings, self.cluster)
        self.mail, self.feeds, self._is_placed = Mail(), {}, False
        self._to_tell = deque([{"type": "donor", "is_open": self._is_donor}])
        known = {"rank": self.seat, "former_size": self._size, "is_late": True}
        answer = self.scheduler.join("worker", **earlier | known)
        self.seat, self.least = answer["seat"], answer["least"]
        return answer

    def _enter(self, start: Control) -> "FormationLink":
        self.formation, self.occasion, self._size = (
            start["formation"],
            start["occasion"],
            start["size"],
        )
        self.has_changed, self.shortage, self._is_placed = False, None, True
        self.mail.drop_unread()
        self.mail.keep_only(self.feeds)
        link = FormationLink(self)
        try:
            link.open(start, self.cluster)
        except BaseException:
            link.close()
            raise
        return link

    def _stand_in(self, size: int, label: str, reason: str) -> "FormationLink":
        link = FormationLink(self, reason)
        link.label, link.servers = label, ["no server"]
        link.rank_info = replace(link.rank_info, rank=self.seat, size=max(size, self.seat + 1))
        return link


class FormationLink(ZmqWorkerLink):
    """It raises `Interrupted` for what the job may outlast."""

    is_elastic = True

    def __init__(self, crew: Crew, interruption: str | None = None) -> None:
        super().__init__(crew.settings, crew.scheduler, crew.progress)
        self._crew, self._interruption = crew, interruption

    def poll(self, seconds: float) -> list[Message | Placement]:
        if self._interruption:
            raise Interrupted(self._interruption)
        return super().poll(seconds)

    def leave(self) -> None:
        """The worker stays in the job, until its `Crew` leaves."""

    def close(self) -> None:
        for caller in self._callers.values():
            caller.close()

    def _hear_scheduler(self, ready: dict[object, int]) -> list[Control]:
        messages = self._crew.drive(ready)
        for message in (each for each in messages if each["type"] == "interrupt"):
            raise Interrupted(message["reason"])
        return messages

    def _lost(self, reason: str) -> JobError:
        return Interrupted(reason)
