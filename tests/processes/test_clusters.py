"""Jobs under mpirun and srun, and on several hosts."""

import ctypes
import os
import re
import shlex
import signal
import socket
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import bpscompress as bps
from bpscompress.bench.network import network
from jobs import (
    BPSLAUNCH,
    assert_all_fail,
    free_port,
    is_running,
    needs_namespaces,
    processes_using,
    slow,
    wait_until,
)
from rounds import SMALL_PARTITIONS, all_codecs, assert_all_codecs_follow_the_arithmetic

OPEN_MPI = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
LAUNCHERS = {"Open MPI": OPEN_MPI, "MPICH": ["mpirun.mpich"]}


def place_and_results():
    place = bps.local_rank(), bps.local_size(), bps.cross_rank(), bps.cross_size()
    return (*place, bps.stats().servers), all_codecs()


def assert_places_and_results(results, places):
    assert [place for place, _ in results] == places
    count = places[0][3]
    hosts = [[rank for rank, x in enumerate(places) if x[2] == host] for host in range(count)]
    assert_all_codecs_follow_the_arithmetic([rounds for _, rounds in results], hosts * (count > 1))


def train_for_ever():
    bps.push_pull(np.ones(10), "w", lr=0.1)
    print(f"worker {bps.rank()} trains as {os.getpid()};", flush=True)
    while True:
        bps.push_pull(np.ones(10), "w", lr=0.1)


def srun(cluster, command, hosts=(2, 1), ranks=None, **variables):
    """Starts the tasks with the variables that srun gives them."""
    places = [(node, i) for node, count in enumerate(hosts) for i in range(count)]
    step = {
        "SLURM_JOB_ID": cluster.variables["DMLC_PS_ROOT_PORT"],
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NUM_TASKS": len(places),
        "SLURM_STEP_TASKS_PER_NODE": ",".join(map(str, hosts)),
    }
    return [
        cluster.start(
            command, SLURM_PROCID=rank, SLURM_NODEID=node, SLURM_LOCALID=i, **step, **variables
        )
        for rank, (node, i) in enumerate(places)
        if ranks is None or rank in ranks
    ]


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.slow("mpi")
def test_two_jobs_under_mpirun_need_no_other_command_and_do_not_meet(cluster, launcher):
    cluster.variables = SMALL_PARTITIONS | {"DMLC_PS_ROOT_PORT": 1234}  # a dummy
    commands = {n: cluster.jobs.worker_command(place_and_results) for n in (2, 3)}
    for n, command in commands.items():
        folder = cluster.jobs.tmp / str(n)  # two of Open MPI's would race to make a shared one
        folder.mkdir()
        mpirun = [*LAUNCHERS[launcher], "-n", str(n), *command]
        cluster.start(mpirun, OMPI_MCA_orte_tmpdir_base=folder)
    assert [job.wait(120) for job in cluster.roles] == [0, 0]
    for n, command in commands.items():
        places = [(rank, n, 0, 1, 1) for rank in range(n)]
        assert_places_and_results(cluster.jobs.results(command, n), places)
    cluster.jobs.assert_nothing_is_left()


@pytest.mark.slow("mpi")
def test_under_mpirun_a_worker_that_has_left_is_free_and_the_others_take_their_time(cluster):
    def work():
        bps.barrier()
        if bps.rank() == 0:
            bps.shutdown()
            Path("left").touch()
        else:
            wait_until(Path("left").exists)
            time.sleep(7)
            bps.shutdown()

    cluster.variables = {"BPSCOMPRESS_TIMEOUT": 6}
    behind_a_shell = ["sh", "-c", shlex.join(cluster.jobs.worker_command(work)) + " || exit 1"]
    jobs = [cluster.start([*each, "-n", "2", *behind_a_shell]) for each in LAUNCHERS.values()]
    assert [job.wait(60) for job in jobs] == [0, 0]
    cluster.jobs.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("victim", "number"),
    [
        ("worker", signal.SIGKILL),
        ("mpirun", signal.SIGTERM),
        ("mpirun", signal.SIGKILL),
        ("server", signal.SIGSTOP),
    ],
)
@pytest.mark.slow("mpi")
def test_nothing_is_left_of_a_job_under_mpirun_that_fails(cluster, victim, number):
    cluster.variables = {"BPSCOMPRESS_PEER_TIMEOUT": 2}
    mpirun = cluster.start([*OPEN_MPI, "-n", "2", *cluster.jobs.worker_command(train_for_ever)])
    mpirun.wait_for("worker 0 trains")
    pid = int(mpirun.output.partition("worker 0 trains as ")[2].partition(";")[0])
    server = int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[-1])
    os.kill({"worker": pid, "mpirun": mpirun.pid, "server": server}[victim], number)
    assert mpirun.wait(60) != 0
    cluster.jobs.assert_nothing_is_left()


@needs_namespaces
@pytest.mark.slow("mpi")
def test_mpirun_across_hosts_starts_a_server_on_each(cluster):
    """Open MPI reaches the second host through a stand-in for ssh, and deals ranks in turn."""
    command = cluster.jobs.worker_command(place_and_results)
    with network(1e9, 2) as (near, far):
        ssh = cluster.jobs.folder / "enter"
        enter = shlex.join(word for word in far.enter if word != "--user")
        ssh.write_text(f'#!/bin/sh\nshift\nexec {enter} unshare --uts sh -c "hostname far; $*"\n')
        ssh.chmod(0o755)
        cluster.variables = {
            "DMLC_PS_ROOT_URI": near.address,
            "DMLC_PS_ROOT_PORT": 9000,
            "BPSCOMPRESS_SECRET": "a phrase of some length",
            **SMALL_PARTITIONS,
        }
        hosts = ["--host", f"{near.address}:2,{far.address}:2", "--map-by", "node", "-n", "3"]
        agent = ["--mca", "plm_rsh_agent", ssh]
        assert cluster.start([*OPEN_MPI, *agent, *hosts, *command], on=near).wait(120) == 0
    places = [(0, 2, 0, 2, 2), (0, 1, 1, 2, 2), (1, 2, 0, 2, 2)]
    assert_places_and_results(cluster.jobs.results(command, 3), places)
    assert f"offers {far.address}:" in cluster.roles[0].output


@needs_namespaces
def test_several_workers_on_each_host_and_the_server_on_one_of_its_own(cluster):
    command = cluster.jobs.worker_command(place_and_results)
    with network(1e9, 3) as (first, second, own):
        cluster.variables |= {"DMLC_PS_ROOT_URI": first.address, "BYTEPS_LOCAL_SIZE": 2}
        cluster.variables |= SMALL_PARTITIONS | {"BPSCOMPRESS_SECRET": "too short"}
        scheduler, server = cluster.scheduler(on=first), cluster.server(on=own)
        for machine, host in enumerate((first, second)):
            cluster.start([BPSLAUNCH, *command], host, DMLC_ROLE="worker", DMLC_WORKER_ID=machine)
        assert [role.wait(120) for role in cluster.roles] == [0] * 4
    places = [(rank % 2, 2, rank // 2, 2, 1) for rank in range(4)]
    assert_places_and_results(cluster.jobs.results(command, 4), places)
    assert f"offers {own.address}:" in server.output
    assert "guess" in scheduler.output


@needs_namespaces
@pytest.mark.slow("faults")
def test_a_name_that_means_loopback_on_the_schedulers_host_serves_the_other_hosts_too(cluster):
    """As on Debian. Each role sees a hosts file of its own."""
    command = cluster.jobs.worker_command(place_and_results)
    with network(1e9, 2) as (near, far):
        cluster.variables |= {"DMLC_PS_ROOT_URI": "node1", **SMALL_PARTITIONS}
        roles = [("scheduler", near), ("server", near), ("worker", near), ("worker", far)]
        for number, (role, host) in enumerate(roles):
            hosts = cluster.jobs.folder / f"hosts{number}"
            hosts.write_text(f"{'127.0.1.1' if host is near else near.address} node1\n")
            script = f'mount --bind {hosts} /etc/hosts && exec "$@"'
            own = ["unshare", "-m", "sh", "-c", script, "sh", BPSLAUNCH, *command]
            cluster.start(own, host, DMLC_ROLE=role, DMLC_WORKER_ID=number % 2)
        assert [role.wait(60) for role in cluster.roles] == [0] * 4
    places = [(0, 1, rank, 2, 1) for rank in range(2)]
    assert_places_and_results(cluster.jobs.results(command, 2), places)


@pytest.mark.parametrize(
    ("prefix", "job"),
    [
        ("OMPI_COMM_WORLD", "PMIX_NAMESPACE"),
        ("HOROVOD", "HOROVOD_GLOO_RENDEZVOUS_PORT"),
        slow("mpi", "PMI", "PALS_APID"),
    ],
)
def test_open_mpis_horovodruns_and_crays_variables_make_a_job(cluster, prefix, job):
    shared = {f"{prefix}_SIZE": 2, f"{prefix}_LOCAL_SIZE": 2, job: free_port()}
    cluster.variables = shared | SMALL_PARTITIONS
    command = cluster.jobs.worker_command(place_and_results)
    for rank in (0, 1):
        cluster.start(command, **{f"{prefix}_RANK": rank, f"{prefix}_LOCAL_RANK": rank})
    assert [role.wait(60) for role in cluster.roles] == [0, 0]
    assert_places_and_results(cluster.jobs.results(command, 2), [(r, 2, 0, 1, 1) for r in (0, 1)])


def test_sruns_variables_make_a_job_that_may_be_joined_again(cluster):
    def work():
        bps.shutdown()
        bps.init()
        return place_and_results()

    command = cluster.jobs.worker_command(work)
    assert [task.wait(60) for task in srun(cluster, command, **SMALL_PARTITIONS)] == [0] * 3
    places = [(0, 2, 0, 2, 2), (1, 2, 0, 2, 2), (0, 1, 1, 2, 2)]
    assert_places_and_results(cluster.jobs.results(command, 3), places)
    assert processes_using(cluster.jobs.tmp) == []


@pytest.mark.slow("faults")
def test_a_hosts_first_worker_may_hold_the_gil_or_end_early(cluster):
    def work():
        if bps.rank() == 0:
            ctypes.PyDLL(None).sleep(3)
        bps.barrier()
        time.sleep(3 * (bps.rank() == 1))

    tasks = srun(cluster, cluster.jobs.worker_command(work), BPSCOMPRESS_PEER_TIMEOUT=1)
    assert [task.wait(60) for task in tasks] == [0] * 3


def test_workers_can_save_when_the_launcher_signals_every_process(cluster):
    def work():
        signal.signal(signal.SIGTERM, lambda *_: told.append(True))
        print("training", flush=True)
        while not bps.push_pull(np.array([len(told)]), "stop", False):
            pass
        time.sleep(0.5)
        bps.save_state("saved")

    told = []
    tasks = srun(cluster, cluster.jobs.worker_command(work))
    for task in tasks:
        task.wait_for("training")
    for pid in processes_using(cluster.jobs.tmp):
        os.kill(pid, signal.SIGTERM)
    assert [task.wait(60) for task in tasks] == [0] * 3
    assert (cluster.jobs.cwd / "saved/bpscompress.state").exists()


@pytest.mark.parametrize("rank", [0, slow("faults", 2)])
def test_a_killed_worker_is_named_and_what_it_hosted_goes_too(cluster, rank):
    command = cluster.jobs.worker_command(train_for_ever)
    tasks = srun(cluster, command, BPSCOMPRESS_PEER_TIMEOUT=1000)
    tasks[rank].wait_for("trains")
    tasks.pop(rank).kill()
    assert_all_fail(tasks, f": worker {rank} ")
    cluster.jobs.assert_nothing_is_left()


@pytest.mark.slow("faults")
def test_a_server_does_not_outlive_a_worker_that_never_joined(cluster):
    (task,) = srun(cluster, [sys.executable, "-c", "import bpscompress as b; b.init()"], ranks=[2])
    task.wait_for("waiting for the scheduler")
    pids = processes_using(cluster.jobs.tmp)
    assert len(pids) == 2
    task.kill()
    cluster.jobs.assert_nothing_is_left()
    wait_until(lambda: not any(map(is_running, pids)))  # a dying process has no variables to read


def test_what_stops_a_hosted_role_is_raised_by_its_worker(cluster):
    command, port = cluster.jobs.worker_command(bps.barrier), cluster.variables["DMLC_PS_ROOT_PORT"]
    with socket.create_server(("127.0.0.1", port)):
        (first,) = srun(cluster, command, ranks=[0])
        assert re.search(f"ConfigError: .*scheduler.*port {port}", first.ended()[1])
    (last,) = srun(cluster, command, ranks=[2], DMLC_INTERFACE="nope0")
    assert re.search("ConfigError: .*DMLC_INTERFACE.*nope0", last.ended()[1])
    cluster.jobs.assert_nothing_is_left()
