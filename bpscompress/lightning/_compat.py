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


def skip_broadcasts(trainer: Trainer) -> Callable[[], None]:
    """Before each batch, all workers wait to hear whether rank 0 has had SIGTERM. That takes a
    round trip, and no setting turns it off. A worker that stops tells the others anyway."""
    loop, name = trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor"
    return wrap(loop, name, lambda _: None) if hasattr(loop, name) else lambda: None
