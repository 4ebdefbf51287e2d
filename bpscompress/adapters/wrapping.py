"""Takes part in a method of a framework's object, where the framework has no hook."""

import functools
from collections.abc import Callable
from typing import Any

from .._errors import ConfigError

# It gets the method as it was, and then that call's arguments.
Around = Callable[..., Any]


def wrap(owner: object, name: str, around: Around) -> Callable[[], None]:
    """Changes this object alone, and returns a function that undoes it."""
    if (plain := getattr(owner, name, None)) is None:
        package = type(owner).__module__.partition(".")[0]
        raise ConfigError(
            f"bpscompress needs {type(owner).__name__}.{name}, which this release of {package} "
            "does not have. docs/frameworks.md lists the releases that were tested"
        )
    was_own = name in vars(owner)
    setattr(owner, name, functools.update_wrapper(functools.partial(around, plain), plain))
    return lambda: setattr(owner, name, plain) if was_own else delattr(owner, name)
