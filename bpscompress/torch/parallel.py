"""BytePS's `DistributedDataParallel`."""

from typing import Any

from ..compression.parse import Params
from ..frontend.interface import init
from ..frontend.options import general_keys
from . import _process_group
from ._ddp import HookState, compression_hook
from ._import import DDP, GradScaler, Optimizer, torch

__all__ = ["DistributedDataParallel"]


class DistributedDataParallel(DDP):
    """PyTorch's, with `compression_hook`, under any launcher. It joins the job if need be.

    Args:
        module: The model. All further arguments but the next four go to PyTorch's class. BytePS's
            order of `device_ids`, `broadcast_buffers` and `compression` is understood too.
        compression: BytePS's argument, where `Compression.fp16` means `values="float16"`.
        compression_params: The settings, such as "int4" or "topk k=1%".
        optimizer: The plain optimizer, as for `HookState`.
        grad_scaler: The `GradScaler`, as for `HookState`.

    Example:
        >>> model = bps.parallel.DistributedDataParallel(model, compression_params="int4")
    """

    def __init__(
        self,
        module: torch.nn.Module,
        *arguments: Any,
        compression: object = None,
        compression_params: Params = None,
        optimizer: Optimizer | None = None,
        grad_scaler: GradScaler | None = None,
        **options: Any,
    ) -> None:
        match arguments:
            case (device_ids, bool(broadcasts), *cast) if len(cast) < 2:
                arguments, options["broadcast_buffers"] = (device_ids,), broadcasts
                compression = cast[0] if cast else compression
        if all(each.is_cpu for each in module.parameters()):  # BytePS wants device_ids even then
            arguments = (None, *arguments[1:]) if arguments else ()
            options.pop("device_ids", None)
        keys = general_keys(compression_params, compression)
        if not torch.distributed.is_initialized():
            init()
        if not torch.distributed.is_initialized():
            _process_group.make_the_default()
        super().__init__(module, *arguments, **options)
        state = HookState(self, keys, optimizer, grad_scaler)
        self.register_comm_hook(state, compression_hook)
