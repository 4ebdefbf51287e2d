"""A job under `bpscompress serve`, whose workers come by `bpscompress join`."""

import json
import os
import re
import signal
import sys
from collections import defaultdict

from jobs import BPSCOMPRESS, TESTS, free_port, wait_until

_EVENT = re.compile(r'^(?:\[\d+\] )?(\{"event".*\})$', re.MULTILINE)


def events_in(text, kind=None):
    found = map(json.loads, _EVENT.findall(text))
    return [each for each in found if kind in (None, each["event"])]


def trainee(**settings):
    return [sys.executable, str(TESTS / "trainee.py"), json.dumps(settings)]


def latest(worker):
    """What a trainee has said last."""
    wait_until(lambda: events_in(worker.output[-2000:]))
    return events_in(worker.output[-2000:])[-1]


def wait_for_steps(workers, size, more=3):
    """Until each has taken some further steps, in a job of that size."""
    for worker in workers:
        wait_until(lambda worker=worker: latest(worker)["size"] == size)
        step = latest(worker)["step"]
        wait_until(lambda worker=worker, step=step: latest(worker)["step"] >= step + more)


def send(worker, number=signal.SIGKILL):
    """To the trainee itself, and not to its launcher."""
    os.kill(latest(worker)["pid"], number)


def assert_replicas_agree(workers):
    """After every round that several have seen."""
    by_version = defaultdict(set)
    for event in (event for each in workers for event in events_in(each.output)):
        by_version[event["version"]].add(event["agreed"])
    assert len(by_version) > 3
    assert [version for version, seen in by_version.items() if len(seen) > 1] == []


def assert_a_newcomer_gets_adams_state(site, script, **variables):
    """The script trains until "stop" appears, and prints its count of updates and its least second
    moment after each step. Its gradients are constant, so that moment only grows."""
    site.serve(1, "--min-workers", 1)
    command, pattern = [sys.executable, "-c", script], r"updates (\d+) moment (\S+)\n"
    first = site.join(command, **variables)
    first.wait_for("updates 20 ")
    count, moment = re.findall(pattern, first.output)[-1]
    (second := site.join(command, **variables)).wait_for("moment")
    (site.cluster.jobs.cwd / "stop").touch()
    assert [each.wait(60) for each in (first, second, site.server)] == [0] * 3
    its_count, its_moment = re.findall(pattern, second.output)[0]
    assert (int(its_count) > int(count), float(its_moment) > float(moment)) == (True, True)


class Site:
    def __init__(self, cluster):
        self.cluster, self.port = cluster, free_port()
        cluster.variables = {}
        self.address = f"127.0.0.1:{self.port}"

    def serve(self, workers, *options, **variables):
        command = [BPSCOMPRESS, "serve", "--port", str(self.port), "--workers", str(workers)]
        self.server = self.cluster.start([*command, *map(str, options)], **variables)
        self.server.wait_for("bpscompress join")
        return self.server

    def join(self, command, *options, through=None, **variables):
        """`command` may be a function, and `through` a proxy."""
        if callable(command):
            command = self.cluster.jobs.worker_command(command)
        address = f"127.0.0.1:{through.port}" if through else variables.pop("at", self.address)
        words = [BPSCOMPRESS, "join", address, *map(str, options), "--", *command]
        return self.cluster.start(words, **variables)

    def status(self):
        done = self.cluster.jobs.call([BPSCOMPRESS, "status", self.address, "--json"])
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def finish(self, workers):
        """Tells the trainees to stop, and checks that they and the job end well and alike."""
        (self.cluster.jobs.cwd / "stop").touch()
        assert [each.wait(60) for each in (*workers, self.server)] == [0] * (len(workers) + 1)
        ends = [event for each in workers for event in events_in(each.output, "end")]
        assert len({each["agreed"] for each in ends}) == 1
        # In a job of fixed size, each counts its own steps.
        assert len({each["step"] for each in ends if "version" in each}) <= 1
        assert sorted(each["rank"] for each in ends) == list(range(len(ends)))
        self.cluster.jobs.assert_nothing_is_left()
        return ends[0]
