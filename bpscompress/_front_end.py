"""What BytePS's and Horovod's interfaces mean in every framework."""

import math
import numbers
from collections.abc import Callable, Sequence, Set
from typing import Any, NoReturn

from . import _api, _lifecycle
from ._errors import ConfigError
from ._log import listed
from .compression.parse import Params, read_keys
from .exchange.job import Job

# Calls without a name take turns with this many names, so that they leave nothing behind.
_UNNAMED = 64


def init(lazy: bool = True, *, backend: str | None = None) -> None:
    """Joins the job. BytePS's `lazy` makes no difference."""
    _lifecycle.init(lazy if isinstance(lazy, str) else backend)


def declare_if_set(name: str, **params: Any) -> None:
    """Sets how a name is compressed. BytePS's scripts also declare names with no settings."""
    if params:
        _api.declare(name, **params)
    else:
        _lifecycle.current().check()


def name_for(name: str | None, call: str) -> str:
    return f"{call}({_lifecycle.current().next_call(call) % _UNNAMED})" if name is None else name


def attributes_of(param: Any) -> dict[str, Any]:
    return {key: getattr(param, key) for key in dir(param) if key.startswith("byteps")}


def with_compression(params: Params, compression: Any, choices: Any) -> dict[str, Any]:
    """The keys of `params`, over what Horovod's `compression` stands for among the `choices`."""
    keys = read_keys("compression_params", params)
    if isinstance(compression, type(choices.fp16)):
        return {"values": "float16"} | keys
    if not isinstance(compression, type(choices.none) | None):
        raise ConfigError(
            f"compression must be Compression.none or Compression.fp16, not {compression!r}; "
            "codecs are chosen by compression_params"
        )
    return keys


def positive(argument: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ConfigError(f"{argument} must be a number above 0, not {value!r}")
    return float(value)


def check_same_names(job: Job, everyones: Sequence[Set[str]]) -> None:
    for rank, names in enumerate(everyones):
        if odd := sorted(names ^ everyones[job.place.rank]):
            job.fail(
                f"and worker {rank} disagree on what to broadcast: only one of them has "
                + listed(odd, 4)
            )


class _NotOffered(ConfigError, AttributeError):
    pass


def refusing(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for a front end."""

    def refuse(name: str) -> NoReturn:
        raise _NotOffered(
            f"{name!r} is not offered by {module}; docs/migrating.md lists what is left out "
            "of BytePS's and Horovod's interfaces"
        )

    return refuse
