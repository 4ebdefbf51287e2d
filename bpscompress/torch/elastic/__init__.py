"""Horovod's elastic training, for scripts that exchange gradients while workers come and go."""

from ._run import run
from ._sampler import ElasticSampler
from ._state import TorchState

__all__ = ["ElasticSampler", "TorchState", "run"]
