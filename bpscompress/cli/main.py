"""The command lines of `bpscompress` and `bpslaunch`."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence

from .._errors import ConfigError, Error
from .._version import __version__
from ..bench import arguments, units
from ..launch import launchers
from ..runtime import roles
from ..runtime.signals import Signalled
from ..settings import read_role
from . import doctor, sites

_BPSLAUNCH_HELP = """\
usage: bpslaunch [COMMAND ...]

Runs the role that DMLC_ROLE names. A scheduler or a server needs no command.
A worker runs COMMAND once for each entry of NVIDIA_VISIBLE_DEVICES, or else
BYTEPS_LOCAL_SIZE times. A command given as one string runs through the shell."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bpscompress", description="Gradient compression for parameter-server training."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")

    run = commands.add_parser(
        "run",
        help="run a whole job on this host",
        description="Starts a scheduler, servers and workers on free loopback ports.",
        usage="bpscompress run [-n WORKERS] [-s SERVERS] [--min-workers N] [--restarts N] "
        "-- COMMAND ...",
    )
    run.set_defaults(run=_run_job, refuse=run.error)
    run.add_argument("-n", "--workers", type=units.count, default=1, help="default: 1")
    run.add_argument("-s", "--servers", type=units.count, default=1, help="default: 1")
    run.add_argument("--min-workers", type=units.count, metavar="N", help=sites.MIN_WORKERS)
    run.add_argument(
        "--restarts",
        type=sites.restarts,
        default=0,
        metavar="N",
        help="start the whole job again if it fails, or with --min-workers a worker that fails, "
        "up to N times; default: 0",
    )
    run.add_argument("command", nargs=argparse.REMAINDER, help="what each worker runs")
    sites.add_commands(commands)

    variables = (
        "Reads DMLC_PS_ROOT_URI, DMLC_PS_ROOT_PORT, DMLC_NUM_WORKER and DMLC_NUM_SERVER, "
        "and exits when all workers have shut down."
    )
    scheduler = commands.add_parser(
        "scheduler", help="run a cluster job's scheduler", description=variables
    )
    scheduler.add_argument("--fd", type=int, help=argparse.SUPPRESS)
    scheduler.set_defaults(run=lambda args: roles.run_scheduler(args.fd))
    server = commands.add_parser(
        "server",
        help="run a further server for `serve`, or one of a cluster job's",
        description=f"Without an address: {variables}",
    )
    sites.add_server_arguments(server)
    demo = commands.add_parser("demo", help="train small models, with and without compression")
    demo.set_defaults(run=_run_demo)
    check = commands.add_parser(
        "doctor",
        help="check this host's installation and the job's variables",
        description="Reports versions, kernels, frameworks, this host's reading of the job's "
        "variables and whether the scheduler answers. Exits with 1 if it finds a problem.",
    )
    check.set_defaults(run=lambda _: doctor.run())
    arguments.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # After an address, argparse would take options for a part of the command.
    end = words.index("--") if words[:1] == ["join"] and "--" in words else len(words)
    args = _parser().parse_args(words[:end])
    if words[:1] == ["join"]:
        args.command += words[end + 1 :]
    return _status(lambda: args.run(args))


def _run_job(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        args.refuse("a command is needed, as in: bpscompress run -n 2 -- python train.py")
    return launchers.run_job(
        args.workers, args.servers, command, restarts=args.restarts, min_workers=args.min_workers
    )


def _run_demo(_: argparse.Namespace) -> int:
    from . import demo  # only the demo pays for importing rich

    return demo.run()


def bpslaunch(argv: Sequence[str] | None = None) -> int:
    command = list(sys.argv[1:] if argv is None else argv)
    if command[:1] in (["-h"], ["--help"]):
        print(_BPSLAUNCH_HELP)
        return 0

    def run_role() -> int:
        match read_role():
            case "scheduler":
                return roles.run_scheduler()
            case "server":
                return roles.run_server()
            case "worker":
                return launchers.run_machine(command[1:] if command[:1] == ["--"] else command)
        raise ConfigError("DMLC_ROLE is not set; it must be scheduler, server or worker")

    return _status(run_role)


def _status(command: Callable[[], int]) -> int:
    try:
        return command()
    except Error as error:
        public = next(kind for kind in type(error).__mro__ if kind.__module__ == "bpscompress")
        print(f"bpscompress: {public.__name__}: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except Signalled as stop:
        return 128 + stop.number
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # nobody reads any more, as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
