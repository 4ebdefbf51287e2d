"""`DistributedOptimizer`: any Keras optimizer, with its gradients exchanged."""

import os
from collections.abc import Iterable
from typing import Any

from .._errors import ConfigError
from ..compression.parse import Params
from ..frontend.accumulation import read_accumulation
from ..frontend.options import Op, general_keys
from ..frontend.process_sets import ProcessSet, global_process_set
from . import _saved
from ._backend import backend
from ._copying import copy_of, unbuilt_copy
from ._gradients import Options
from ._import import keras
from ._types import Optimizer
from ._wrapper import become, exchanger_in, inner_of, subclass
from .compression import Compression


def DistributedOptimizer(
    optimizer: Optimizer | str | dict[str, object],
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: object = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: Op = Op.Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: object = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    *,
    use_locking: bool = False,
    aggregation_frequency: int | None = None,
    global_batch_count_per_step: int | None = None,
    compression_params: Params = None,
) -> keras.optimizers.Optimizer:
    """Returns a copy of the optimizer that averages gradients over all workers before each update.

    Momentum in front of the codec is from Zheng, Huang and Kwok, "Communication-Efficient
    Distributed Blockwise Momentum SGD with Error-Feedback" (NeurIPS 2019).

    Args:
        optimizer: A Keras optimizer, or its name or config.
        name: The copy's name in Keras.
        compression: Horovod's argument, where `Compression.fp16` means `values="float16"`.
        compression_params: The compression settings. A variable's `byteps_*` attributes win.
        sparse_as_dense: Turns off the warning that sparse gradients are sent as dense ones.
        op: `Average` or `Sum`, over the workers.
        gradient_predivide_factor: Divides the gradients before the sum, and multiplies after it.
        backward_passes_per_step, aggregation_frequency: The calls of `apply` in one update.
        average_aggregated_gradients: Averages those calls' gradients, in place of adding them.
        global_batch_count_per_step: The batches in one update, over all workers together.
        process_set: The workers to average over. One that is no member trains by itself.
        use_locking, device_dense, device_sparse, num_groups, groups, scale_local_gradients: Have
            no effect.

    Example:
        >>> optimizer = bps.DistributedOptimizer("adam", compression_params="int4")
        >>> model.compile(optimizer, "mse", jit_compile=False)
    """
    passes = backward_passes_per_step
    if aggregation_frequency is not None:
        if passes not in (1, aggregation_frequency):
            raise ConfigError("aggregation_frequency is backward_passes_per_step; pass only one")
        passes = aggregation_frequency
    accumulation = read_accumulation(
        op,
        gradient_predivide_factor,
        passes,
        average_aggregated_gradients,
        global_batch_count_per_step,
    )
    settings = general_keys(compression_params, compression)
    options = Options(settings, accumulation, sparse_as_dense, process_set)
    backend().check_usable()
    original = _checked(optimizer)
    wrapper = copy_of(original, name or f"Distributed{type(original).__name__}")
    exchanger = become(wrapper, subclass(type(wrapper), options))
    if loaded := _saved.state_of(inner_of(original)):
        exchanger.state.load(loaded)
    return wrapper


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: dict[str, object] | None = None,
    compression: object = Compression.none,
    legacy_opts: bool = False,
    **options: Any,
) -> keras.Model:
    """Loads a compiled model and wraps its optimizer, which gets the file's compression state.

    Args:
        filepath: A file that `model.save` wrote.
        custom_optimizers: Optimizer classes that Keras does not know.
        custom_objects: Any other such objects, by name.
        legacy_opts: Horovod's argument, which has no effect.
        compression, **options: As for `DistributedOptimizer`. The file does not hold them.

    Example:
        >>> model = bps.load_model("model.keras", compression_params="int4")
    """
    custom = {kind.__name__: kind for kind in custom_optimizers or ()} | (custom_objects or {})
    model = keras.models.load_model(filepath, custom_objects=custom)
    if (loaded := getattr(model, "optimizer", None)) is None:
        raise ConfigError(
            f"{filepath} holds no optimizer. Load it with keras.models.load_model(), and compile "
            "it with a DistributedOptimizer"
        )
    wrapper = DistributedOptimizer(unbuilt_copy(loaded), compression=compression, **options)
    become(loaded, type(wrapper))  # in place, since the model refers to it more than once
    return model


def _checked(optimizer: object) -> Optimizer:
    if isinstance(optimizer, str | dict):
        try:
            optimizer = keras.optimizers.get(optimizer)
        except ValueError as error:
            raise ConfigError(str(error)) from None
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise ConfigError(
            f"expected an optimizer of Keras 3, not {type(optimizer).__module__}."
            f"{type(optimizer).__name__}. Those of tf.compat.v1 and tf_keras are not supported; "
            "use keras.optimizers, and unset TF_USE_LEGACY_KERAS"
        )
    checked: Optimizer = optimizer
    if exchanger_in(checked) is not None:
        raise ConfigError("this optimizer is distributed already; wrap it only once")
    return checked
