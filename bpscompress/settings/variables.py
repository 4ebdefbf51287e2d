"""Reads one environment variable at a time. A bad value's error names the variable."""

import math
import os
from collections.abc import Mapping

from .._errors import ConfigError, suggest


class Variables:
    def __init__(self, environ: Mapping[str, str] | None) -> None:
        self._environ = os.environ if environ is None else environ

    def text(self, name: str) -> str | None:
        return self._environ.get(name, "").strip() or None

    def required(self, name: str) -> str:
        if (value := self.text(name)) is None:
            raise ConfigError(f"{name} is not set, and a job with a scheduler needs it")
        return value

    def integer(self, name: str, default: int | None, least: int, most: int | None = None) -> int:
        if default is not None and self.text(name) is None:
            return default
        value = self.required(name)
        try:
            number = int(value)
        except ValueError:
            number = least - 1
        if number < least or (most is not None and number > most):
            bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
            raise ConfigError(f"{name} must be a whole number {bounds}, not {value!r}")
        return number

    def seconds(self, name: str, default: float) -> float:
        value = self.text(name)
        try:
            number = default if value is None else float(value)
        except ValueError:
            number = math.nan
        if not 0 < number < math.inf:
            raise ConfigError(f"{name} must be a number of seconds above 0, not {value!r}")
        return min(number, 1e9)  # some waits overflow on more

    def choice(self, name: str, choices: tuple[str, ...]) -> str | None:
        value = self.text(name)
        if value is not None and value.lower() not in choices:
            raise ConfigError(f"{name} cannot be {value!r}; {suggest(value, choices)}")
        return value and value.lower()

    def flag(self, name: str, default: bool = False) -> bool:
        yes, no = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
        return default if (word := self.choice(name, yes + no)) is None else word in yes
