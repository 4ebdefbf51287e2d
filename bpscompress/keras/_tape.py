"""`DistributedGradientTape`, for TensorFlow."""

from collections import defaultdict
from typing import Protocol

from .._errors import ConfigError
from ..compression.parse import Params
from ..frontend.accumulation import read_accumulation
from ..frontend.collectives import Reduction
from ..frontend.options import Op, general_keys
from ..frontend.process_sets import ProcessSet, global_process_set
from . import _loss_scale
from ._backend import tensorflow
from ._gradients import Gradients, Options
from ._import import keras
from ._names import Names
from ._types import Tensor
from .compression import Compression

# A tape lasts for one step, so names and residuals belong to the variables.
_names = defaultdict[ProcessSet, Names](lambda: Names("tape"))


class _Tape(Protocol):
    def __enter__(self) -> object: ...
    def __exit__(self, *arguments: object) -> None: ...
    def gradient(self, *arguments: object, **options: object) -> object: ...


class DistributedGradientTape:
    """Stands for a `tf.GradientTape`, and averages what its `gradient` returns over all workers.

    Args:
        gradtape: The tape, before or after it has recorded.
        compression: Horovod's argument, where `Compression.fp16` means `values="float16"`.
        compression_params: The compression settings. A variable's `byteps_*` attributes win.
        sparse_as_dense: Turns off the warning that sparse gradients are sent as dense ones.
        op: `Average` or `Sum`, over the workers.
        gradient_predivide_factor: Divides the gradients before the sum, and multiplies after it.
        process_set: The workers to average over.
        device_dense, device_sparse, num_groups, groups, scale_local_gradients: Have no effect.

    Example:
        >>> tape = bps.DistributedGradientTape(tape, compression_params="int4")
        >>> optimizer.apply(tape.gradient(loss, variables), variables)
    """

    def __init__(
        self,
        gradtape: _Tape,
        device_dense: str = "",
        device_sparse: str = "",
        compression: object = Compression.none,
        sparse_as_dense: bool = False,
        op: Op = Op.Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: object = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
        *,
        compression_params: Params = None,
    ) -> None:
        backend = self._backend = tensorflow()
        import tensorflow as tf

        if not isinstance(gradtape, tf.GradientTape):
            raise ConfigError(f"expected a tf.GradientTape, not {type(gradtape).__name__}")
        backend.check_usable()
        settings, self._bps_tape = general_keys(compression_params, compression), gradtape
        accumulation = read_accumulation(op, gradient_predivide_factor)
        options = Options(settings, accumulation, sparse_as_dense, process_set)
        self._gradients = Gradients(backend, _names[process_set], options)
        self._reduction = Reduction(
            process_set, Op.Average if accumulation.average else Op.Sum, None
        )

    def __enter__(self) -> "DistributedGradientTape":
        self._bps_tape.__enter__()
        return self

    def __exit__(self, *arguments: object) -> None:
        self._bps_tape.__exit__(*arguments)

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_bps_tape"), name)

    def gradient(
        self, target: object, sources: object, *arguments: object, **options: object
    ) -> object:
        """As the tape's own. A source that is no variable gets its average without compression."""
        own = self._bps_tape.gradient(target, sources, *arguments, **options)
        return self._backend.uncompiled(self._exchanged)(target, sources, own)

    def _exchanged(self, target: object, sources: object, own: object) -> object:
        import tensorflow as tf

        flat, gradients = tf.nest.flatten(sources), tf.nest.flatten(own)
        named = [i for i, each in enumerate(flat) if isinstance(each, tf.Variable | keras.Variable)]
        results: dict[int, Tensor | None] = {}
        if named:
            parameters = self._gradients.parameters([flat[i] for i in named])
            specs = zip(named, (parameter.compression() for parameter in parameters), strict=True)
            stateful = [flat[i] for i, spec in specs if spec.ef or spec.mu is not None]
            scale = _loss_scale.scale_of(tf.nest.flatten(target))
            _loss_scale.note_exchange(stateful, knows_scale=scale is not None)
            self._gradients.exchange(
                parameters,
                [gradients[i] for i in named],
                lambda averages: results.update(zip(named, averages, strict=True)),
                scale if stateful and scale is not None else 1.0,
                skips_overflows=scale is not None,
            )
            self._pass_gradients_on(gradients, results)
        for i, gradient in enumerate(gradients):
            if i not in results and gradient is not None:
                tensor = self._backend.dense(gradient)[0]
                results[i] = self._backend.allreduce(tensor, self._reduction)
        return tf.nest.pack_sequence_as(own, [*map(results.get, range(len(gradients)))])

    def _pass_gradients_on(
        self, own: list[Tensor | None], results: dict[int, Tensor | None]
    ) -> None:
        """For an outer tape, to which the exchange counts as an `allreduce`."""
        import tensorflow as tf

        backend = self._backend
        both = [i for i in results if own[i] is not None]

        def backward(*upstream: object) -> list[Tensor | None]:
            means = [backend.allreduce(backend.dense(x)[0], self._reduction) for x in upstream]
            return [*means, *[None] * len(both)]

        if both:
            linked = tf.custom_gradient(lambda *pairs: (pairs[len(both) :], backward))(
                *(backend.dense(own[i])[0] for i in both), *(results[i] for i in both)
            )
            results.update(zip(both, linked, strict=True))
