"""A server's logic, without I/O: pushes in, results out."""

import math
from collections.abc import Callable, Sequence

from .. import _limits
from .._errors import ConfigError, JobError
from .._log import listed
from ..compression.codec import ENTRY_POINTS
from ..compression.partition import Partition
from ..compression.spec import PLAIN
from ..compression.state import State
from ..transport.link import Bytes
from . import wire
from .disputes import Retractions, may_be_retracted
from .joins import JoinRelay
from .members import members_of
from .reductions import server_divides
from .rounds import Round
from .signature import LOAD, WITH_LAYOUT, Signature
from .stalls import StallDetector


class Aggregator:
    """Raises `JobError` when workers disagree on a compressed call, or a round can never end."""

    def __init__(
        self,
        workers: Sequence[str],
        kernels: str,
        read_lr: Callable[[int, int], float | None],
        is_elastic: bool = False,
    ) -> None:
        """If it `is_elastic`, rounds end without the workers that have left."""
        self._kernels, self._read_lr, self._is_elastic = kernels, read_lr, is_elastic
        self._partitions: dict[tuple[int, int], tuple[Signature, Partition]] = {}
        self._begin(workers)

    def regroup(self, workers: Sequence[str], is_afresh: bool) -> None:
        """Forgets the calls, and keeps the residuals unless the training starts afresh."""
        if is_afresh:
            self._partitions.clear()
        growth = len(workers) / len(self._workers)
        for signature, partition in self._partitions.values():
            if growth != 1 and signature.average and not server_divides(signature):
                partition.state.scale_residual(growth)  # the workers divide it by their number
        self._begin(workers)

    def _begin(self, workers: Sequence[str]) -> None:
        self._workers = workers
        self._signatures: list[dict[int, Signature]] = [{} for _ in workers]  # by rank, then tensor
        self._newest: dict[int, Signature] = {}  # by tensor
        self._open: dict[tuple[int, int], Round] = {}  # the oldest first
        self._sequences: dict[tuple[int, int], int] = {}  # of the last round that ended
        self._restores: dict[tuple[int, int], dict[int, bytearray]] = {}  # by rank, until a round
        self._left: set[int] = set()
        self._stalls, self._joins = StallDetector(workers), JoinRelay(workers)
        self._retractions = Retractions(len(workers))
        self.replies: list[tuple[int, Bytes]] = []  # other than results, for the server to send

    @property
    def idle(self) -> bool:
        return not self._open

    def receive(self, rank: int, message: memoryview, now: float) -> list[Round]:
        """Returns the rounds that this message completes."""
        complete = []
        try:
            for entry in wire.entries(message):
                if entry.kind != wire.PUSH:
                    self._hear(rank, entry)
                elif finished := self._push(rank, entry, now):
                    complete.append(finished)
        except ValueError as error:
            raise JobError(
                f"{self._workers[rank]} sent a server a message that makes no sense: {error}"
            ) from None
        return complete

    def states_of(self, tensor: int, count: int) -> dict[int, State]:
        found = ((index, self._partitions.get((tensor, index))) for index in range(count))
        return {index: each[1].state for index, each in found if each}

    def leave(self, rank: int, now: float = 0.0) -> list[Round]:
        """Returns the rounds that were waiting for it alone."""
        self._left.add(rank)
        self._joins.check(self._left)
        self._drop_retracted()
        try:
            return [self._close(x, now) for x in list(self._open.values()) if self._can_end(x)]
        except ValueError as error:
            raise JobError(f"a worker sent a server a push that makes no sense: {error}") from None

    def longest_wait(self, now: float) -> tuple[float, str, int]:
        """How long the oldest open round has waited, for whom, and a worker who waits."""
        for waiting in self._open.values():
            awaited = (rank for rank in waiting.members if rank not in waiting.payloads)
            if not (absent := [rank for rank in awaited if rank not in self._left]):
                continue  # it is being retracted
            text = f"{listed((self._workers[rank] for rank in absent), 4)} to push {waiting}"
            for other in self._open.values():
                if absent[0] in other.payloads:
                    text += (
                        f", while worker {absent[0]} waits for {other}. "
                        "Do all workers make the same calls, and run the same number of steps?"
                    )
                    break
            return now - waiting.opened, text, min(waiting.payloads)
        return 0.0, "", 0

    def _hear(self, rank: int, entry: wire.Entry) -> None:
        match entry.kind:
            case wire.DEFINE:
                self._define(rank, entry)
            case wire.RESTORE:
                key = entry.tensor, entry.partition
                self._restores.setdefault(key, {})[rank] = bytearray(entry.body)
            case wire.WITHDRAW:
                self._withdraw(rank, entry)
            case wire.CHECK:
                current = self._open.get((entry.tensor, entry.partition))
                signature = self._signatures[rank].get(entry.tensor)
                if current and signature and current.sequence == entry.sequence:
                    current.checkers |= {rank}
                    self._check_same(current, signature, rank)
                    self._report_dispute(current)
            case wire.RETRACT:
                self._retractions.hear(rank, entry)
                self._drop_retracted()
            case wire.JOINED | wire.BEGUN:
                self.replies += self._joins.hear(rank, entry)
                self._joins.check(self._left)
            case wire.FORGET:
                self._forget(rank, entry.tensor, min(entry.partition, _limits.PARTITIONS))
            case wire.BLOCKED:
                if (question := self._stalls.report(rank, entry.body)) and not self._left:
                    self.replies += [(each, question) for each in range(len(self._workers))]
            case wire.COUNTS:
                self._stalls.answer(rank, entry.body)
            case _:
                raise ValueError("no such entry goes to a server")

    def _withdraw(self, rank: int, entry: wire.Entry) -> None:
        key = entry.tensor, entry.partition
        current = self._open.get(key)
        if current is None or current.sequence != entry.sequence or rank not in current.payloads:
            raise ValueError("there is no such push to withdraw")
        payload = current.payloads.pop(rank)
        current.carried.discard(rank)
        if not current.payloads:
            del self._open[key]
            self._restores.pop(key, None)
        body = payload if entry.flags & wire.SEND_BACK else b""
        self.replies.append(
            (rank, wire.header(wire.RETURNED, len(body), *key, entry.sequence) + body)
        )

    def _forget(self, rank: int, tensor: int, partitions: int) -> None:
        """Drops what can be made again from the next signature, which that worker will send."""
        self._signatures[rank].pop(tensor, None)
        self._newest.pop(tensor, None)
        for key in ((tensor, index) for index in range(partitions)):
            self._sequences.pop(key, None)
            if key in self._partitions and self._partitions[key][0].layout.spec == PLAIN:
                del self._partitions[key]

    def _define(self, rank: int, entry: wire.Entry) -> None:
        if len(entry.body) > _limits.SIGNATURE_BYTES or entry.tensor >= _limits.NAMES:
            raise ValueError("a signature is past the limits")
        signature = Signature.decode(bytes(entry.body))
        if rank not in members_of(signature.name, len(self._workers)):
            raise ValueError("it is no member of that group")
        # Equal signatures share one object, so that the check on each push is one of identity.
        if signature != self._newest.get(entry.tensor):
            self._newest[entry.tensor] = signature
        self._signatures[rank][entry.tensor] = self._newest[entry.tensor]

    def _push(self, rank: int, entry: wire.Entry, now: float) -> Round | None:
        who = self._workers[rank]
        signature = self._signatures[rank].get(entry.tensor)
        if signature is None or rank in self._left:
            raise ValueError("no push was due")
        if entry.partition >= _limits.PARTITIONS or not 0 <= entry.lr < math.inf:
            raise ValueError("a partition or a learning rate is past the limits")
        key = entry.tensor, entry.partition
        if (current := self._open.get(key)) is None:
            if (
                not 0
                < (entry.sequence - self._sequences.get(key, entry.sequence - 1)) % 2**32
                < 2**31
            ):
                raise JobError(f"{who} pushed {signature.name!r} again in round {entry.sequence}")
            members = members_of(signature.name, len(self._workers))
            current = self._open[key] = Round(*key, entry.sequence, signature, members, now)
        elif signature is not current.signature:
            self._check_same(current, signature, rank)
        if entry.sequence != current.sequence or rank in current.payloads:
            raise JobError(
                f"{who} pushed round {entry.sequence} while a server waited for {current}"
            )

        current.payloads[rank] = entry.body
        current.flags |= entry.flags
        if entry.flags & wire.CARRIED:
            current.carried.add(rank)
        current.needed = current.needed or not entry.flags & wire.OPTIONAL
        if entry.flags & wire.TRACED:
            current.traced[rank] = now
        self._take_lr(current, rank, entry)
        return self._close(current, now) if self._can_end(current) else None

    def _take_lr(self, current: Round, rank: int, entry: wire.Entry) -> None:
        """That of the first member which pushes counts."""
        if not entry.flags & (wire.LR_HERE | wire.LR_IN_FILE):
            if entry.lr:
                current.weights[rank] = entry.lr
        elif rank < current.lr_from:
            in_file, current.lr_from = entry.flags & wire.LR_IN_FILE, rank
            current.lr = self._read_lr(entry.tensor, entry.sequence) if in_file else entry.lr
            if current.lr is None:
                raise JobError(
                    f"lr.s does not hold the learning rate for {current}. Was it overwritten?"
                )

    def _close(self, current: Round, now: float) -> Round:
        key, signature = (current.tensor, current.index), current.signature
        if current.carried:
            current.check_carried()
        del self._open[key]
        self._sequences[key], current.closed = current.sequence, now
        if signature.call == LOAD and not any(current.payloads.values()):
            self._partitions.pop(key, None)  # the checkpoint does not have this tensor
        elif signature.call in WITH_LAYOUT:
            current.partition = self._partition(key, signature)
            current.cost = 4 * current.partition.size * len(current.payloads)
            for sender, payload in current.payloads.items():
                if len(payload) not in (due := current.due()) and sender not in current.carried:
                    raise JobError(
                        f"{self._workers[sender]} pushed {len(payload)} bytes for {current}, "
                        f"not {due[-1]}"
                    )
            if self._restores and key in self._restores:
                current.restore(self._restores.pop(key))
        return current

    def _check_same(self, current: Round, signature: Signature, rank: int) -> None:
        if signature != current.signature:
            first = self._workers[next(iter(current.payloads))]
            difference = current.signature.differences(first, signature, self._workers[rank])
            reason = f"the workers disagree on {current}: {difference}"
            if not may_be_retracted(signature, current.signature):
                raise JobError(reason)
            current.dispute = current.dispute or reason

    def _report_dispute(self, current: Round) -> None:
        """Once all members are in the call. They may be told more than once."""
        heard = current.payloads.keys() | current.checkers | self._absent
        if current.dispute and heard.issuperset(current.members):
            body = current.dispute.encode(errors="backslashreplace")
            word = wire.header(wire.DISPUTED, len(body), current.tensor) + body
            self.replies += [(rank, word) for rank in current.members]

    def _drop_retracted(self) -> None:
        for tensor, answers in self._retractions.complete(self._absent):
            self._open = {key: x for key, x in self._open.items() if key[0] != tensor}
            self.replies += answers

    @property
    def _absent(self) -> set[int]:
        """Those that no round waits for. In any other job, one that is leaving still retracts."""
        return self._left if self._is_elastic else set()

    def _partition(self, key: tuple[int, int], signature: Signature) -> Partition:
        state = None
        if key in self._partitions:
            made_for, partition = self._partitions[key]
            if made_for is signature:
                return partition
            if made_for.layout.spec != PLAIN:  # workers see to it that the partitions still fit
                state = partition.state
                if state.owed and made_for.spec != signature.spec:  # only onebit can read that
                    state.residual, state.owed = state.settled_residual(), 0
        try:
            layout = signature.layout
        except ConfigError as error:  # all else in a spec has passed the same parser on a worker
            raise JobError(
                f"a server cannot use the workers' codec: {error}. Install the codec on each "
                f"server's host, with an entry point in {ENTRY_POINTS!r}; register_codec reaches "
                "only its own process"
            ) from None
        if key[1] >= layout.count:
            raise ValueError(f"{signature.name!r} has no partition {key[1]}")
        partition = Partition(layout, key[1], self._kernels, None, state)
        self._partitions[key] = signature, partition
        return partition

    def _can_end(self, waiting: Round) -> bool:
        if waiting.dispute:
            self._report_dispute(waiting)
            return False
        lacking = len(waiting.members) - len(waiting.payloads)
        if lacking and self._left:
            absent = (rank for rank in sorted(self._left) if rank not in waiting.payloads)
            gone = [rank for rank in absent if rank in waiting.members]
            if self._is_elastic and len(gone) == lacking:
                waiting.absent = gone
                return True
            if gone and not self._is_elastic:
                self._give_up(waiting, gone[0])
        return not lacking

    def _give_up(self, waiting: Round, gone: int) -> None:
        if waiting.needed:
            raise JobError(
                left_early(self._workers[gone], waiting.signature.name, waiting.sequence)
            )
        del self._open[waiting.tensor, waiting.index]
        word = wire.header(wire.DROPPED, 0, waiting.tensor, waiting.index, waiting.sequence)
        self.replies += [(rank, word) for rank in waiting.payloads]


def left_early(worker: str, name: str, sequence: int) -> str:
    return (
        f"{worker} left while {name!r} was waiting for it in round {sequence}. "
        "Do all workers run the same number of steps?"
    )
