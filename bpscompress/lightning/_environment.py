"""A job with servers, as Lightning wants to be told of a cluster."""

from .._errors import ConfigError
from ..settings import RankInfo
from ..torch._import import torch
from ._import import ClusterEnvironment


class JobEnvironment(ClusterEnvironment):
    """The launcher has started the workers, and their process group needs no address."""

    def __init__(self, place: RankInfo) -> None:
        self.place = place

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return "127.0.0.1"

    @property
    def main_port(self) -> int:
        return 0

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return self.place.size

    def global_rank(self) -> int:
        return self.place.rank

    def local_rank(self) -> int:
        return self.place.local_rank

    def node_rank(self) -> int:
        return self.place.machine

    def set_world_size(self, size: int) -> None:
        """The job has fixed it."""

    def set_global_rank(self, rank: int) -> None:
        """The job has fixed it."""

    def devices(self, found: list[torch.device]) -> list[torch.device]:
        """One for each of this host's workers. They share a device if there is only one."""
        workers = self.place.local_size
        if len(found) == 1:
            return found * workers
        if len(found) < workers or (len(found) > workers and found[0].type == "cpu"):
            raise ConfigError(
                f"the Trainer has devices={len(found)}, but the launcher has started {workers} of "
                "the job's workers on this host. Make the two equal, or leave devices out"
            )
        return found[:workers]
