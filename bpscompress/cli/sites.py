"""The commands for a job behind one address: `serve`, `join`, `status` and further servers."""

import argparse
import shlex
import socket
from functools import partial
from typing import Any

from .._errors import ConfigError
from .._log import counted
from ..bench import units
from ..launch import launchers
from ..runtime import roles
from ..settings import Cluster, Settings
from ..settings.address import split_address
from ..transport import addresses
from ..transport.server import Port

MIN_WORKERS = "go on while at least N workers are there, and let others join; default: need all"
_PORT = 9000
_UNROUTED = "192.0.2.1"  # reserved for examples, so it shows the way out of this host


def add_commands(commands: Any) -> None:
    serve = commands.add_parser(
        "serve",
        help="run a job's scheduler and server behind one port",
        description="Waits for workers, which need only `bpscompress join` and the secret.",
    )
    serve.set_defaults(run=_serve)
    serve.add_argument("--port", type=_port, default=_PORT, help=f"default: {_PORT}")
    serve.add_argument(
        "--workers", "-n", type=units.count, required=True, help="the number that it starts with"
    )
    serve.add_argument("--min-workers", type=units.count, metavar="N", help=MIN_WORKERS)
    serve.add_argument(
        "--servers",
        "-s",
        type=units.count,
        default=1,
        help="counting this one. Start the others with `bpscompress server`; default: 1",
    )
    serve.add_argument("--host", help="the one address to listen on; default: all of this host's")
    serve.add_argument(
        "--public-address",
        type=_host,
        metavar="HOST[:PORT]",
        help="how workers reach this port, for the line that is printed",
    )

    join = commands.add_parser(
        "join",
        help="run workers for the job that `serve` runs",
        usage="bpscompress join HOST:PORT [-n WORKERS_HERE] [--restarts N] -- COMMAND ...",
    )
    join.set_defaults(run=partial(_join, join))
    join.add_argument("address", type=_address, metavar="HOST:PORT")
    join.add_argument("-n", "--workers", type=units.count, default=1, help="default: 1")
    join.add_argument(
        "--restarts",
        type=restarts,
        default=0,
        metavar="N",
        help="start a worker that fails again, up to N times; default: 0",
    )
    join.add_argument("command", nargs="*", default=[], help="what each worker runs")

    status = commands.add_parser("status", help="show how far each worker of a running job is")
    status.set_defaults(run=_show_status)
    status.add_argument("address", type=_address, metavar="HOST:PORT")
    status.add_argument("--json", action="store_true", help="print the figures as JSON")


def add_server_arguments(server: argparse.ArgumentParser) -> None:
    server.set_defaults(run=_run_server)
    server.add_argument(
        "address", nargs="?", type=_address, metavar="HOST:PORT", help="that of `serve`"
    )
    server.add_argument("--port", type=_port, help="to listen on; default: any free one")
    server.add_argument(
        "--public-address",
        type=_host,
        metavar="HOST[:PORT]",
        help="how workers reach that port; default: as this host reaches the scheduler",
    )


def restarts(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number from 0, not {text!r}")
    return int(text)


def _serve(args: argparse.Namespace) -> int:
    def announce(settings: Settings, port: int) -> None:
        host, public_port = args.public_address or (_own_address(where.host), None)
        address = shlex.quote(f"{addresses.bracketed(host)}:{public_port or port}")
        lines = [f"Waiting for {counted(args.workers, 'worker')} on port {port}."]
        if settings.secret_file:
            lines.append(f"Copy {settings.secret_file} to each host's home folder, with `scp -p`.")
        elif settings.secret:
            lines.append("Set the same BPSCOMPRESS_SECRET on each host.")
        lines += ["Run this on each host:", f"  bpscompress join {address} -- python train.py"]
        if args.servers > 1:
            lines.append(f"And this for {counted(args.servers - 1, 'further server')}:")
            lines.append(f"  bpscompress server {address}")
        print(*lines, sep="\n", flush=True)

    host = args.host.strip("[]") if args.host else addresses.every_address()
    where = Cluster(host, args.port, 0, args.servers, args.workers, is_served=True)
    return roles.serve(where, args.min_workers, announce)


def _own_address(listened_on: str) -> str:
    if listened_on not in (addresses.EVERY, addresses.EVERY_V6):
        return listened_on
    return addresses.route_to(_UNROUTED) or socket.gethostname()


def _join(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if not args.command:
        parser.error(
            f"a command is needed, as in: bpscompress join {args.address} -- python train.py"
        )
    return launchers.join_job(args.address, args.workers, args.command, args.restarts)


def _run_server(args: argparse.Namespace) -> int:
    return roles.run_server(args.address, Port(args.port, *(args.public_address or ())))


def _show_status(args: argparse.Namespace) -> int:
    from . import status  # only this command pays for importing rich

    return status.show(args.address, args.json)


def _port(text: str) -> int:
    if not text.strip().isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, not {text!r}")
    return int(text)


def _host(text: str) -> tuple[str, int | None]:
    try:
        return split_address(text.strip(), "it")
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _address(text: str) -> str:
    host, port = _host(text)
    return f"{addresses.bracketed(host)}:{port or _PORT}"
