"""The package's logger, and the wording that its messages share."""

import logging
import sys
from collections.abc import Iterable

log = logging.getLogger("bpscompress")


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(f"bpscompress: {self.format(record)}\n")
            sys.stderr.flush()
        except (OSError, ValueError):  # a closed stream must not stop a job from cleaning up
            pass


def start_logging(level: int) -> None:
    """Logs to standard error, unless the program gave this logger a handler of its own."""
    log.setLevel(level)
    if not log.handlers:
        log.addHandler(_Stderr())
        log.propagate = False


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Iterable[object], most: int = 8) -> str:
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest
