"""The ways that payloads take under the torch backend, for ranks that are really on one host."""

import os
from contextlib import ExitStack
from unittest import mock

import bpscompress as bps
from bpscompress.transport.cables import Outlet
from jobs import APART
from proxy import Proxy

WAYS = ["lanes", "cables", "both", "gloo"]


def rejoin(dial=Outlet.dial, is_apart=True):
    bps.shutdown()
    os.environ.update(APART if is_apart else {})
    with mock.patch.object(Outlet, "dial", dial):
        bps.init()


def going(way, work):
    """Under "both" rank 1 shares no memory, and under "gloo" a firewall stops its calls."""

    def refuse(*_):
        raise ConnectionRefusedError("refused")

    def rejoin_and_work():
        is_odd = bps.rank() == 1
        dial = refuse if is_odd and way == "gloo" else Outlet.dial
        rejoin(dial, is_apart=is_odd or way != "both")
        return work()

    return work if way == "lanes" else rejoin_and_work


def relayed(work):
    """The last rank's worker reaches each server through a relay, and `work` gets those."""

    def rejoin_and_work():
        relays, dial, last = [], Outlet.dial, bps.size() - 1

        def dial_relay(outlet, rank, seconds):
            if rank != last:
                return dial(outlet, rank, seconds)
            relays.append(relay := stack.enter_context(Proxy(outlet.port)))
            return dial(outlet._replace(port=relay.port), rank, seconds)

        with ExitStack() as stack:
            rejoin(dial_relay)
            result = work(relays)
            bps.shutdown()
        return result

    return rejoin_and_work
