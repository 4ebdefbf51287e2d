"""All that this adapter uses of Lightning's private loops. It was run on Lightning 2.6."""

from collections.abc import Callable
from contextlib import ExitStack

from ..adapters.wrapping import wrap
from ._import import Trainer


def watch_loops(
    trainer: Trainer, after_batch: Callable[[], None], after_epoch: Callable[[], None]
) -> ExitStack:
    """No hook comes after all others, and any of those may set `trainer.should_stop`."""

    def end_batch(plain: Callable[..., None], *args: object) -> None:
        after_batch()
        plain(*args)

    def end_epoch(plain: Callable[[], None]) -> None:
        plain()
        after_epoch()

    undo = ExitStack()
    undo.callback(wrap(trainer.fit_loop.epoch_loop, "on_advance_end", end_batch))
    undo.callback(wrap(trainer.fit_loop, "on_advance_end", end_epoch))
    return undo


class Sigterm:
    """Lightning spreads the news of SIGTERM with a broadcast before each batch, which takes a round
    trip, and no setting turns that off. This holds the signal back until the workers have voted."""

    def __init__(self, trainer: Trainer, undo: ExitStack) -> None:
        self._trainer, self.has_come = trainer, False
        undo.callback(wrap(trainer._signal_connector, "_sigterm_notifier_fn", self._note))
        undo.callback(
            wrap(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda _: None)
        )

    def pass_on(self) -> None:
        self._trainer._signal_connector.received_sigterm = True

    def _note(self, plain: object, signal: int, frame: object) -> None:
        if not self.has_come and (launcher := self._trainer.strategy.launcher):
            launcher.kill(signal)
        self.has_come = True
