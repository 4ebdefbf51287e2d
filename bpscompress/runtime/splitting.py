"""Horovod's `init(comm=[ranks])`: the workers that list the same ranks become a job of their own.

They start it as workers under `horovodrun` do, so its first worker hosts the scheduler.
"""

import os
import secrets
import socket
from collections.abc import Sequence

from .._errors import ConfigError
from .._log import listed
from ..settings import Settings, for_part_of_job, needs_secret
from ..settings.secret import new_secret
from ..transport import addresses
from .job import Job


def variables_for_part(job: Job, settings: Settings, ranks: Sequence[int]) -> dict[str, str]:
    """All workers of the job call this, each with its own list."""
    if job.engine.formations or (settings.cluster and settings.cluster.is_served):
        raise ConfigError("init(comm): a job under `serve` or with a minimum cannot be split")
    offer = _offer(settings) if ranks[0] == job.rank else ("", "", "")
    everyone = job.allgather_object((list(ranks), job.cross_rank, offer), "init(comm)")
    if job.rank not in ranks or len({*ranks} & {*job.ranks}) < len(ranks):
        raise ConfigError(
            f"init(comm): worker {job.rank} of {job.size} lists the ranks {listed(ranks)}. It must "
            "list its own and those that train with it, each once"
        )
    for rank in (rank for rank in ranks if everyone[rank][0] != list(ranks)):
        raise ConfigError(
            f"init(comm): worker {job.rank} lists the ranks {listed(ranks)}, but worker {rank} "
            f"lists {listed(everyone[rank][0])}"
        )
    here = [rank for rank in ranks if everyone[rank][1] == job.cross_rank]
    address, secret, token = everyone[ranks[0]][2]
    place = ranks.index(job.rank), len(ranks), here.index(job.rank), len(here)
    variables = for_part_of_job(os.environ, *place, address, token)
    return variables | ({"BPSCOMPRESS_SECRET": secret} if needs_secret(variables) else {})


def _offer(settings: Settings) -> tuple[str, str, str]:
    """Where the others can reach this host, should they be on others. Also a secret and a name."""
    known = (
        settings.cluster.host if settings.cluster else os.environ.get("MASTER_ADDR", "localhost")
    )
    address = addresses.resolve(known)
    own = address and addresses.route_to(address)
    host = own if own and not addresses.is_loopback(own) else known
    with socket.create_server(("", 0)) as probe:
        port = probe.getsockname()[1]
    return f"{addresses.bracketed(host)}:{port}", new_secret(), secrets.token_hex(8)
