"""Horovod's `SyncBatchNorm`."""

from .._errors import ConfigError
from ..frontend.options import Op
from ._functions import allreduce
from ._import import Tensor, torch


class SyncBatchNorm(torch.nn.BatchNorm1d):
    """Batch normalization by the statistics of all workers' batches, for inputs of two or more
    dimensions. It takes the arguments of PyTorch's layers, and works on any device.

    In training, each layer waits for one round trip in each direction of a pass. The batches may
    differ in size, and may be empty.

    Example:
        >>> net = torch.nn.Sequential(torch.nn.Conv2d(3, 64, 3), bps.SyncBatchNorm(64))
    """

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ConfigError(
                f"SyncBatchNorm takes a batch of {self.num_features} channels, not one of the "
                f"shape {tuple(input.shape)}"
            )
        if not self.training:
            known = self.running_mean, self.running_var, self.weight, self.bias
            return torch.nn.functional.batch_norm(input, *known, known[0] is None, 0.0, self.eps)
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        mean, variance, count = _statistics(x)
        self._track(mean, variance * count / (count - 1))
        scale, shape = (variance + self.eps).rsqrt().to(x.dtype), (-1, *[1] * (x.dim() - 2))
        scale = scale if self.weight is None else scale * self.weight
        result = (x - mean.to(x.dtype).view(shape)) * scale.view(shape)
        return (result if self.bias is None else result + self.bias.view(shape)).to(input.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        means, variances, batches = self.running_mean, self.running_var, self.num_batches_tracked
        if self.track_running_stats and not (means is None or variances is None or batches is None):
            batches += 1
            share = 1 / float(batches) if self.momentum is None else self.momentum
            means.lerp_(mean.detach().to(means.dtype), share)
            variances.lerp_(variance.detach().to(variances.dtype), share)


def _statistics(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean and variance over all workers, and the number of its elements."""
    others, own = [0, *range(2, x.dim())], x.numel() // x.shape[1]
    variance, mean = torch.var_mean(x, others, correction=0) if own else (x.sum(others),) * 2
    # In 64 bits, since the variance may be tiny beside the mean's square.
    variance, mean = variance.double(), mean.double()
    sums = own * torch.cat([mean, variance + mean.square(), mean.new_ones(1)])
    totals = allreduce(sums, op=Op.Sum)
    if (count := totals[-1].detach()) < 2:
        raise ConfigError("in training, SyncBatchNorm needs more than one value in each channel")
    mean, square = (totals[:-1] / count).chunk(2)
    return mean, (square - mean.square()).clamp_min(0), count
