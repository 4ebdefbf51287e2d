"""Links a worker to the others on its host, so that they send one payload between them."""

from .._log import counted, log
from ..exchange.engine import Engine
from ..settings import Settings
from ..transport.host import HostLink

_NAME = "neighbours()"


def link_neighbours(engine: Engine, settings: Settings) -> None:
    """All workers call this as they join. Each host decides for itself."""
    own = engine.rank_info
    if engine.formations or not 1 < own.machines < own.size:  # a carrier must not drop out
        return
    link, is_linked = HostLink(own.rank), False
    try:
        offers = engine.gather_quietly((own.machine, link.address, settings.host_sum), _NAME)
        addresses = {rank: x[1] for rank, x in enumerate(offers) if x[0] == own.machine}
        is_wanted = len(addresses) > 1 and all(offers[rank][2] for rank in addresses)
        have_called = engine.gather_quietly(is_wanted and link.call(addresses), _NAME)
        if all(have_called[rank] for rank in addresses):
            try:
                link.answer([*addresses])
            except OSError as error:
                engine.fail(f"could not link to the other workers on its host: {error!r}")
            engine.pipeline.use_host(link, [*addresses])
            is_linked = True
    finally:
        if not is_linked:
            link.close()
    if own.rank == min(addresses) and is_wanted:
        who = f"the {counted(len(addresses), 'worker')} on the host of worker {own.rank}"
        if not is_linked:
            log.warning(
                "%s cannot reach each other's Unix sockets, so each sends its own payloads. Run "
                "them as one user in one container, or set BPSCOMPRESS_HOST_SUM=0",
                who,
            )
        elif own.rank == 0:
            log.info("%s sum among themselves first, and send one payload", who)
