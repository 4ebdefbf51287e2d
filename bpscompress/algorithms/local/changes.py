"""A worker's own change: its weights minus the agreed ones, a batch of partitions at a time."""

from collections.abc import Iterator, Sequence

from ..base import Parameter
from ..flat import dithered
from ..space import Batch, Space, Values, span_of


def changes(
    space: Space,
    parameters: Sequence[Parameter],
    spans: Sequence[slice],
    agreed: Values,
    batches: Sequence[Batch],
    written_in: int | None = None,
) -> Iterator[tuple[Batch, Values]]:
    """Yields each batch's change. If it is `written_in` a round, the weights then become the agreed
    ones plus that array, as the caller has left both.

    Only one batch's worth is held, and those tensors that had to be copied into the space.
    """
    room, opened, first = space.xp.empty_like(agreed[span_of(batches[0])]), dict[int, Values](), 0
    for batch in batches:
        start, stop = span_of(batch).start, span_of(batch).stop
        change, pieces = room[: stop - start], []
        for index in range(first, len(spans)):
            if (span := spans[index]).start >= stop:
                break
            if index not in opened:
                opened[index] = space.read(parameters[index].weights(), written_in is not None)
            low, high = max(span.start, start), min(span.stop, stop)
            own = opened[index].reshape(-1)[low - span.start : high - span.start]
            pieces.append((own, agreed[low:high], change[low - start : high - start]))
        for own, common, out in pieces:
            space.xp.subtract(own, _as_held(space, common, own), out=out)
        yield batch, change
        if written_in is not None:
            for own, common, out in pieces:
                held = _as_held(space, common, own)
                if own.itemsize > 2:
                    space.xp.add(held, out, out=own)
                else:
                    own[...] = dithered(space, held + out, own.dtype, written_in)
        while first < len(spans) and spans[first].stop <= stop:
            if first in opened and written_in is not None:
                space.write(parameters[first].weights(), opened[first])
            opened.pop(first, None)
            first += 1


def _as_held(space: Space, agreed: Values, own: Values) -> Values:
    """Rounded to the weights' type. Otherwise a move that is too small for 16 bits would count as
    this worker's change, and be taken back in the next round."""
    if own.dtype == agreed.dtype:
        return agreed
    return space.cast(space.cast(agreed, own.dtype), agreed.dtype)
