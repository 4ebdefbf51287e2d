"""Deals out what is left of an epoch to the workers that are there now."""

from collections.abc import Iterator, Mapping, Sized

import numpy as np

from ..._errors import ConfigError
from ...runtime.default import default_job
from .._import import torch


class ElasticSampler(torch.utils.data.Sampler[int]):
    """Splits a data set among the workers, and splits the rest of the epoch anew when they change.

    Put it into a `TorchState`, call `set_epoch` for each epoch, and `record_batch` for each batch.
    All workers get equally many samples, so a few may come twice in an epoch.

    Args:
        dataset: Anything that has a length.
        shuffle: Whether each epoch has a random order.
        seed: Decides that order, and must be the same on all workers.

    Example:
        >>> sampler = bps.elastic.ElasticSampler(dataset)
        >>> loader = torch.utils.data.DataLoader(dataset, batch_size=32, sampler=sampler)
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        if not isinstance(dataset, Sized):
            raise ConfigError(f"the data set must have a length, unlike {type(dataset).__name__}")
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.epoch = self.processed_num = 0
        self._first = 0  # the count of processed samples when this pass began

    def set_epoch(self, epoch: int) -> None:
        """Begins that epoch. Naming the one that is under way keeps what has been processed."""
        if epoch != self.epoch:
            self.epoch, self.processed_num, self._first = epoch, 0, 0

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Notes that every worker has processed one more batch of that size."""
        self.processed_num += batch_size * default_job().size

    def state_dict(self) -> dict[str, int]:
        """The epoch, and the number of its samples that have been processed."""
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Takes what `state_dict` gave."""
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Makes the length that of what is left. A `TorchState` calls this."""
        self._first = self.processed_num

    def __len__(self) -> int:
        return -(-max(len(self.dataset) - self._first, 0) // default_job().size)

    def __iter__(self) -> Iterator[int]:
        self.reset()
        job, order = default_job(), np.arange(len(self.dataset))
        if self.shuffle:
            np.random.default_rng([self.seed % 2**64, self.epoch]).shuffle(order)
        padded = np.resize(order[self._first :], len(self) * job.size)
        return map(int, padded[job.rank :: job.size])
