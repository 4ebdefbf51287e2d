"""The environment's variables."""

import pytest

import bpscompress as bps
from bpscompress._settings import read_local_size, read_settings

WORKER = {
    "DMLC_ROLE": "worker",
    "DMLC_PS_ROOT_URI": "127.0.0.1",
    "DMLC_PS_ROOT_PORT": "1234",
    "DMLC_NUM_WORKER": "3",
    "DMLC_NUM_SERVER": "1",
    "DMLC_WORKER_ID": "2",
}


def test_ranks_count_machines_times_local_size():
    local = WORKER | {"BYTEPS_LOCAL_SIZE": "4", "BYTEPS_LOCAL_RANK": "1"}
    place = read_settings("worker", local).place
    assert (place.rank, place.size, place.machine, place.machines) == (9, 12, 2, 3)
    assert read_settings("worker", local | {"BYTEPS_GLOBAL_RANK": "5"}).place.rank == 5


def test_one_machine_ignores_its_scheduler_unless_forced():
    single = WORKER | {"DMLC_NUM_WORKER": "1", "DMLC_WORKER_ID": "0"}
    assert read_settings("worker", single).cluster is None
    assert read_settings("worker", single | {"BYTEPS_FORCE_DISTRIBUTED": "1"}).cluster.port == 1234


@pytest.mark.parametrize("name", WORKER)
def test_a_missing_variable_is_named(name):
    with pytest.raises(bps.ConfigError, match=name):
        read_settings("worker", WORKER | {name: ""})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DMLC_ROLE", "wroker"),
        ("DMLC_ROLE", "server"),
        ("DMLC_PS_ROOT_PORT", "70000"),
        ("DMLC_WORKER_ID", "3"),
        ("DMLC_NUM_SERVER", "0"),
        ("BYTEPS_PARTITION_BYTES", "4MB"),
        ("BYTEPS_MIN_COMPRESS_BYTES", "-1"),
        ("BYTEPS_LOG_LEVEL", "LOUD"),
        ("BYTEPS_ENABLE_ASYNC", "1"),
        ("BPSCOMPRESS_TIMEOUT", "inf"),
        ("BPSCOMPRESS_PEER_TIMEOUT", "0"),
        ("BPSCOMPRESS_KERNELS", "avx512"),
        ("BPSCOMPRESS_THREADS", "0"),
    ],
)
def test_a_bad_variable_is_named(name, value):
    with pytest.raises(bps.ConfigError, match=name):
        read_settings("worker", WORKER | {name: value})


@pytest.mark.parametrize(
    "environ",
    [
        {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"},
        {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "2"},
        {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"},
    ],
)
def test_another_launchers_workers_do_not_each_train_alone(environ):
    with pytest.raises(bps.ConfigError, match="cannot take its ranks"):
        read_settings("worker", environ)


def test_plain_python_inside_sbatch_is_a_job_of_one():
    assert read_settings("worker", {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8"}).place.size == 1


@pytest.mark.parametrize(("devices", "count"), [("0,1,5", 3), ("0", 1), ("all", 2), ("", 2)])
def test_a_list_of_devices_wins_over_the_local_size(devices, count):
    assert read_local_size({"NVIDIA_VISIBLE_DEVICES": devices, "BYTEPS_LOCAL_SIZE": "2"}) == count
