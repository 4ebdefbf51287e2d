"""`serve`, `join` and `status`: a job behind one port, whose workers only connect outward."""

import os
import re
import signal
import socket
import time
from pathlib import Path

import numpy as np
import pytest

import bpscompress as bps
from jobs import BPSCOMPRESS, assert_all_fail, free_port, wait_until
from proxy import Proxy
from sites import latest, trainee, wait_for_steps


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def say_place_and_sum():
    total = bps.push_pull(np.full(3_000_000, 1.0 + bps.rank(), "f4"), "w", average=False)
    place = bps.rank(), bps.size(), bps.local_rank(), bps.local_size(), bps.cross_size()
    print("place", place, "sum", set(total.tolist()))


def listening_ports(pid):
    own = {os.readlink(each) for each in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [each for each in Path("/proc/net").glob("tcp*") if each.name in ("tcp", "tcp6")]
    rows = [line.split() for each in tables for line in each.read_text().splitlines()[1:]]
    return [int(x[1][-4:], 16) for x in rows if x[3] == "0A" and f"socket:[{x[9]}]" in own]


def test_hosts_join_through_tunnels_with_nothing_but_the_address(site):
    server = site.serve(3)
    with Proxy(site.port) as one, Proxy(site.port) as other:
        pair = site.join(say_place_and_sum, "-n", 2, through=one)
        pair.wait_for("waiting for 1 of 3 workers")
        assert listening_ports(server.pid) == [site.port]
        single = site.join(say_place_and_sum, through=other)
        assert [each.wait(60) for each in (pair, single, server)] == [0] * 3
        assert (one.connections, other.connections) == (4, 2)
    assert sorted(re.findall("place (.*)", pair.output + single.output)) == [
        "(0, 3, 0, 2, 2) sum {6.0}",
        "(1, 3, 1, 2, 2) sum {6.0}",
        "(2, 3, 0, 1, 2) sum {6.0}",
    ]
    assert "sum among themselves" in pair.output


def test_the_printed_line_has_the_public_address_and_no_secret(site):
    server = site.serve(1, "--public-address", "[fd00::7]:443", BPSCOMPRESS_SECRET="a long phrase")
    assert "bpscompress join '[fd00::7]:443' -- python train.py" in server.output
    assert "BPSCOMPRESS_SECRET" in server.output
    assert "a long phrase" not in server.output


@pytest.mark.skipif(not has_ipv6(), reason="this platform has no IPv6")
def test_one_port_takes_ipv6_and_ipv4(site):
    server, at = site.serve(2, "--servers", 2), f"[::1]:{site.port}"
    further = site.cluster.start([BPSCOMPRESS, "server", at])
    workers = [site.join(say_place_and_sum, at=each) for each in (at, site.address)]
    assert [each.wait(60) for each in (*workers, server, further)] == [0] * 4
    assert all("sum {3.0}" in each.output for each in workers)


def test_a_further_server_has_a_fixed_port_and_is_reached_at_its_public_address(site):
    server = site.serve(2, "--servers", 2)
    with Proxy(port := free_port()) as forward:
        options = "--port", str(port), "--public-address", f"localhost:{forward.port}"
        further = site.cluster.start([BPSCOMPRESS, "server", site.address, *options])
        workers = site.join(say_place_and_sum, "-n", 2)
        assert [each.wait(60) for each in (workers, server, further)] == [0] * 3
        assert forward.connections == 2
    assert workers.output.count("sum {3.0}") == 2


def test_hosts_that_do_not_fit_or_give_up_leave_the_job_waiting(site):
    server, early = site.serve(2), site.join(trainee())
    wait_until(lambda: site.status()["waiting_for"] == "1 of 2 workers")
    assert_all_fail([site.join(trainee(), "-n", 2)], "room for 1 more worker")
    assert_all_fail([site.join(trainee(), BPSCOMPRESS_SECRET="another phrase")], "SECRET")
    early.send_signal(signal.SIGINT)
    assert early.wait(60) == 130
    workers = [site.join(trainee()) for _ in range(2)]
    wait_for_steps(workers, 2)
    assert_all_fail([site.join(trainee())], "--min-workers")
    site.finish(workers)
    assert "turned away" in server.output


def test_status_shows_each_worker_and_names_the_slowest(site):
    site.serve(2)
    workers = [site.join(trainee(pause=pause)) for pause in (0.001, 0.1)]
    wait_for_steps(workers, 2, more=25)
    before, status, after = latest(workers[0]), site.status(), latest(workers[0])
    fast, slow = (
        next(x for x in status["workers"] if x["pid"] == latest(w)["pid"]) for w in workers
    )
    assert (status["state"], status["slowest"]) == ("running", slow["worker"])
    assert before["step"] - 20 <= fast["step"] <= after["step"] + 1
    assert fast["waited_seconds"] > slow["waited_seconds"]
    assert slow["seconds_per_step"] >= 0.1
    # Rank 0 sends its 240,000 bytes once, and the default codec a hundredth of that in each step.
    for key, once in (("sent_bytes", fast["worker"] == 0), ("received_bytes", fast["worker"] == 1)):
        assert 2000 < (fast[key] - 240_000 * once) / fast["step"] < 3500

    os.kill(slow["pid"], signal.SIGSTOP)
    time.sleep(2)
    contacts = {x["pid"]: x["last_contact_seconds"] for x in site.status()["workers"]}
    os.kill(slow["pid"], signal.SIGCONT)
    assert contacts[slow["pid"]] >= 2 > contacts[fast["pid"]]
    table = site.cluster.jobs.call([BPSCOMPRESS, "status", site.address]).stdout
    assert f"Worker {slow['worker']} is the slowest" in table
    assert len(re.findall(r"^[01] .*training.* kB .* s ago", table, re.MULTILINE)) == 2
    site.finish(workers)


@pytest.mark.parametrize(
    ("words", "status", "told"),
    [
        ("serve --workers 2 --min-workers 3", 2, "--min-workers is 3"),
        ("run -n 2 --min-workers 3 -- true", 2, "--min-workers is 3"),
        ("serve --workers 2 --port 70000", 2, "0 to 65535"),
        ("serve --workers 2 --host 192.0.2.1", 2, "cannot listen on 192.0.2.1:9000"),
        ("join 127.0.0.1:{port}", 2, "a command is needed"),
        ("join host:port -- true", 2, "'host:port'"),
        ("status 127.0.0.1:{port}", 1, "no job answers at 127.0.0.1:"),
    ],
)
def test_a_mistake_is_named(jobs, words, status, told):
    done = jobs.call([BPSCOMPRESS, *words.format(port=free_port()).split()])
    assert (done.returncode, told in done.stderr) == (status, True), done.stderr
