"""Which server takes which partition.

The first request for a partition decides for good. So workers agree whatever order they ask in,
and workers that disagree on a tensor still meet at its first partition's server, which tells them.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .. import _limits


class PlacementRequest(NamedTuple):
    name: str
    costs: list[int]  # one for each partition
    recurring: bool  # balanced apart, so that one large broadcast does not skew every step


class Placement(NamedTuple):
    name: str
    tensor: int  # stands for the name on the wire
    servers: list[int]


def read_request(fields: object) -> PlacementRequest:
    """Raises `ValueError` for what no worker sends."""
    match fields:
        case [name, list(costs), recurring] if len(costs) <= _limits.PARTITIONS and all(
            type(cost) is int for cost in costs
        ):
            return PlacementRequest(_limits.check_name(name), costs, bool(recurring))
    raise ValueError("these are no partitions")


class Placer:
    def __init__(self, servers: int) -> None:
        self._placements: dict[str, tuple[int, ...]] = {}  # the tensor, and then the servers
        self._loads: defaultdict[bool, list[int]] = defaultdict(lambda: [0] * servers)

    def place(self, request: PlacementRequest, among: Sequence[int] = ()) -> Placement:
        """By default it chooses among all servers."""
        if len(self._placements) >= _limits.NAMES and request.name not in self._placements:
            raise OverflowError(f"more names than the limit of {_limits.NAMES:,}")
        tensor, *servers = self._placements.get(request.name) or [len(self._placements)]
        loads = self._loads[request.recurring]
        for cost in request.costs[len(servers) :]:
            lightest = min(among, key=loads.__getitem__) if among else loads.index(min(loads))
            loads[lightest] += cost
            servers.append(lightest)
        self._placements[request.name] = tensor, *servers
        return Placement(request.name, tensor, servers)
