"""The errors that callers can catch."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of every error that bpscompress raises."""


class ConfigError(Error, ValueError):
    """A setting or an argument is wrong. Nothing was changed."""


class PayloadError(Error, ValueError):
    """A payload is damaged, or was made with other settings."""


class MismatchError(ConfigError, RuntimeError):
    """The workers disagree on an uncompressed call. Each gets this, and the job goes on."""


class JobError(Error):
    """A peer died, timed out or disagreed on a compressed call. The job is over."""


for _error in (Error, ConfigError, MismatchError, PayloadError, JobError):
    _error.__module__ = "bpscompress"


def suggest(word: str, choices: Iterable[str]) -> str:
    """Ends a message about an unknown word with the nearest choice, or with all of them."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.5):
        return f"did you mean {nearest[0]!r}?"
    return "choose from " + ", ".join(map(repr, choices))
