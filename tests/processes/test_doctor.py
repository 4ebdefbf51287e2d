"""`bpscompress doctor`."""

import re
import socket
from pathlib import Path

import numpy as np
import pytest

import bpscompress as bps
from bpscompress.runtime.hosting import own_module
from bpscompress.settings import JOB_VARIABLES
from jobs import BPSCOMPRESS, ROOT, needs_namespaces

DOCTOR = [BPSCOMPRESS, "doctor"]
SECRET = "a phrase of some length"
slow = pytest.mark.slow("bench")


@pytest.fixture
def cluster(cluster):
    """An MXNet that loads at once, since the real one takes most of each check's time."""
    (cluster.jobs.folder / "mxnet.py").write_text("import os; os._exit(0)")
    cluster.variables["PYTHONPATH"] = cluster.jobs.folder
    return cluster


def test_a_sound_host_has_no_problem(jobs):
    done = jobs.call(DOCTOR, BYTEPS_THREADPOOL_SIZE=4, BPSCOMPRESS_KERNELS="portable")
    assert (done.returncode, done.stderr) == (0, "")
    for fact in (bps.__version__, np.__version__, "portable", "CUDA", "MXNet", "a job of one"):
        assert fact in done.stdout
    assert "no effect: BYTEPS_THREADPOOL_SIZE" in done.stdout


def test_it_knows_every_variable_that_is_read():
    source = "".join(path.read_text() for path in ROOT.glob("bpscompress/settings/*.py"))
    assert set(re.findall(r'"((?:DMLC|BYTEPS|BPSCOMPRESS|GLOO)_[A-Z_]+)"', source)) == {
        *JOB_VARIABLES
    }


def test_it_asks_the_scheduler_without_joining_and_hides_the_secret(cluster):
    cluster.variables |= {"BPSCOMPRESS_SECRET": SECRET, "BYTEPS_LOG_LEVEL": "DEBUG"}
    roles = [cluster.scheduler(), cluster.server(), cluster.worker(bps.barrier, 0)]
    for role in roles[1:]:
        role.wait_for("has answered")
    sound, counts, secret = (
        cluster.start(DOCTOR, DMLC_ROLE="worker", DMLC_WORKER_ID=1, **variables)
        for variables in ({}, {"DMLC_NUM_SERVER": 3}, {"BPSCOMPRESS_SECRET": "another"})
    )
    assert [doctor.wait(60) for doctor in (sound, counts, secret)] == [0, 1, 1]
    assert "this is worker 1 of 2" in sound.output
    assert "waits for worker 1" in sound.output
    assert SECRET not in sound.output
    assert "DMLC_NUM_SERVER is 3 here, but 1 there" in counts.output
    assert re.search(r"PROBLEM: .*SECRET is not this process's\n +Fix: Set the same", secret.output)
    roles.append(cluster.worker(bps.barrier, 1))
    assert [role.wait(60) for role in roles] == [0] * 4


@pytest.mark.parametrize(
    ("variables", "problems"),
    [
        (
            {"BPSCOMPRESS_SECRETT": "hush", "DMLC_NUM_WORKERS": 2, "BPSCOMPRESS_THREADS": 0},
            ["name it BPSCOMPRESS_SECRET", "name it DMLC_NUM_WORKER", "THREADS must be"],
        ),
        pytest.param(
            {"DMLC_NUM_WORKER": 1, "OMPI_COMM_WORLD_SIZE": 2},
            ["OMPI_COMM_WORLD_SIZE counts 2 ranks, but this job would have 1"],
            marks=slow,
        ),
        ({"BPSCOMPRESS_INSECURE": 1}, ["anyone who can reach", "unset BPSCOMPRESS_INSECURE"]),
        pytest.param({}, ["no answer from 127.0.0.1"], marks=slow),
        pytest.param({"DMLC_WORKER_ID": None}, ["DMLC_WORKER_ID is not set"], marks=slow),
    ],
)
def test_each_problem_comes_with_its_fix(cluster, variables, problems):
    place = {"DMLC_ROLE": "worker", "DMLC_WORKER_ID": 0}
    status, output = cluster.start(DOCTOR, **place | variables).ended()
    assert status == 1
    assert all(problem in output for problem in problems)
    assert output.count("PROBLEM:") == output.count("Fix:") >= len(problems)
    assert "hush" not in output


def test_a_port_that_another_program_has_and_a_framework_that_does_not_load(cluster):
    (cluster.jobs.cwd / "mxnet.py").write_text("raise OSError('libquadmath.so.0 is missing')")
    with socket.create_server(("127.0.0.1", cluster.variables["DMLC_PS_ROOT_PORT"])) as listener:
        doctor = cluster.start(DOCTOR, DMLC_ROLE="scheduler", PYTHONPATH=cluster.jobs.cwd)
        with listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n")
            status, output = doctor.ended()
    assert status == 1
    assert "another program listens" in output
    assert re.search(r"MXNet +PROBLEM: .*libquadmath", output)


@slow
def test_on_a_schedulers_host_mxnet_is_tried_without_starting_its_own(cluster):
    del cluster.variables["PYTHONPATH"]
    status, output = cluster.start(DOCTOR, DMLC_ROLE="scheduler").ended()
    assert status == 0
    assert "not started, and nothing else listens" in output


@needs_namespaces
def test_an_address_that_is_not_this_hosts(cluster):
    doctor = ["unshare", "-rn", "sh", "-c", f"ip link set lo up; {BPSCOMPRESS} doctor"]
    _, output = cluster.start(doctor, DMLC_ROLE="server", DMLC_NODE_HOST="10.77.0.9").ended()
    assert "10.77.0.9 is not this host's" in output


@slow
@needs_namespaces
def test_an_address_without_a_route(cluster):
    doctor = ["unshare", "-rn", *DOCTOR]
    _, output = cluster.start(doctor, DMLC_ROLE="server", DMLC_PS_ROOT_URI="10.77.0.1").ended()
    assert "cannot be reached by any route" in output


def test_our_own_front_end_does_not_pose_as_a_framework_that_is_missing(jobs):
    (jobs.folder / "shown.py").write_text("import sys; print(*sys.path, sep='\\n')")
    path = jobs.call(own_module("shown"), PYTHONPATH=jobs.folder).stdout.splitlines()
    assert path[-1] == str(Path(bps.__file__).parents[1])
