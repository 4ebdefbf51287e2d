"""What BytePS's and Horovod's interfaces mean in every framework."""

from collections.abc import Callable, Sequence, Set
from typing import Any, NoReturn

from .. import _api, _lifecycle
from .._errors import ConfigError
from .._log import listed
from ..exchange.job import Job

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


def name_of_gradient(name: str | None) -> str | None:
    return name and f"{name}/gradient"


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
