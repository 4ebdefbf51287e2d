"""The size below which a model's tensors skip the codec, where the user has chosen none."""

from collections.abc import Sequence

_TOLERATED, _AIMED_AT = 0.05, 0.002  # the shares of a model's bytes that skip it
_LEAST = 256  # bytes. Below this the headers outweigh what a codec saves


def lowered_threshold(sizes: Sequence[int], usual: int) -> int | None:
    """For a model that is largely made of small tensors, as adapters are. None for any other."""
    small, total = sorted(size for size in sizes if size < usual), sum(sizes)
    if sum(small) <= _TOLERATED * total:
        return None
    skipped = 0
    for size in small:
        skipped += size
        if size >= _LEAST and skipped > _AIMED_AT * total:
            return size
    return None
