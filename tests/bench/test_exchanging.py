"""`bench exchange`: every system really averages, on the link that was asked for."""

import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from bpscompress.bench.exchange import in_turns
from bpscompress.bench.steps import WARM_UP, Gradients
from bpscompress.bench.subjects import Subject
from commands import (
    MODEL_BYTES,
    assert_is_a_plot,
    model,
    needs_mxnet,
    needs_namespaces,
    refusal,
    results,
    slow,
)
from jobs import BPSCOMPRESS, is_running, wait_until
from reference import CODECS, Exchange, gradient

EXCHANGE = "bench", "exchange", "--steps", "2"


def by_system(found):
    return {row["system"]: row for row in found["systems"]}


def error_by_the_reference(jobs, codec):
    gradients = Gradients(str(jobs.cwd / "model.json"))
    exchange = Exchange({**CODECS[codec], "ef": "vanilla"}, 2, 300_000, 300_000, "large")
    for step in range(WARM_UP + 2):
        inputs = [gradients.of("large", rank, step).ravel() for rank in range(2)]
        result = exchange.push_pull(inputs)
    wanted = np.mean(inputs, axis=0)[:100_000]
    return pytest.approx(np.linalg.norm(result[:100_000] - wanted) / np.linalg.norm(wanted), 1e-3)


@slow
@needs_namespaces
@needs_mxnet
def test_every_system_averages_over_the_shaped_link(jobs):
    words = shlex.split(
        "--link 100mbit --codec none --codec quantize-4 --codec onebit --plot e.png"
    )
    before = Path("/proc/net/dev").read_text().count("\n")
    found = results(jobs, *EXCHANGE, "--model", model(jobs), *words, mxnet=True)
    assert not found["left_out"]
    assert "speed-up over Gloo" in jobs.shown
    # The share of the gradients' bytes that leaves a worker's interface, and the error left.
    exact, rough = pytest.approx(0, abs=1e-6), pytest.approx(1.1, abs=0.9)
    expected = {
        "none": (1, exact),
        "quantize-4": (0.13, error_by_the_reference(jobs, "quantize-4")),
        "onebit": (0.035, error_by_the_reference(jobs, "onebit")),
        "gloo": (1, exact),
        "ddp": (1, exact),
        "ddp-fp16": (0.5, pytest.approx(0.00055, abs=0.00045)),
        "ddp-powersgd": (0.008, rough),
        "mxnet": (1, exact),
        "mxnet-2bit": (0.064, rough),
    }
    assert list(by_system(found)) == list(expected)
    for row, (share, error) in zip(found["systems"], expected.values(), strict=True):
        # An interface also counts TCP's receipts, and what a full queue made it send again.
        assert 0.9 * share < row["sent_bytes"] / MODEL_BYTES < 1.5 * share + 0.06, row
        assert row["error"] == error, row
        # No machine, however fast, gets these bytes through that link sooner.
        assert min(row["each_ms"]) > (share * MODEL_BYTES - 65536) * 8 / 100e6 * 1000, row
    assert Path("/proc/net/dev").read_text().count("\n") == before
    assert not list(jobs.tmp.glob("bpscompress*"))
    assert_is_a_plot(jobs.cwd / "e.png")


@slow
@needs_namespaces
def test_with_a_server_on_each_host_a_share_of_the_bytes_stays_there(jobs):
    shapes = {str(number): [100_000] for number in range(12)}
    words = shlex.split("--link 10gbit -n 3 --colocate --codec none --peers none")
    found = results(jobs, *EXCHANGE, "--model", model(jobs, shapes), *words)
    assert found["servers"] == 3
    assert found["systems"][0]["sent_bytes"] / 4.8e6 == pytest.approx(4 / 3, 0.05)


@slow
@needs_namespaces
def test_one_wider_tensor_does_not_widen_what_a_peer_sends(jobs):
    np.savez(jobs.cwd / "g.npz", w=gradient(500_000, 0), scale=np.float64(1), none=np.ones(0))
    words = ["--model", "g.npz", "--link", "1gbit", "--codec", "none", "--peers", "gloo", "ddp"]
    for row in results(jobs, *EXCHANGE, *words)["systems"]:
        assert 2e6 < row["sent_bytes"] < 3e6


@pytest.mark.parametrize(
    ("systems", "launches", "is_fast", "expected"),
    [
        ("abcdG", None, True, "GaGbGcGdG"),
        ("abG", None, True, "GGaGGbG"),
        ("abG", None, False, "abG"),
        ("ab", None, True, "ab"),
        ("abG", 2, True, "abGabG"),
    ],
)
def test_gloo_is_launched_in_turns_with_the_others(systems, launches, is_fast, expected):
    subjects = {x: Subject("gloo") if x == "G" else Subject(x, "none") for x in systems}
    assert in_turns([*subjects.values()], launches, is_fast) == [subjects[x] for x in expected]


def test_several_launches_give_their_median_and_their_spread(jobs):
    words = shlex.split("--codec none --peers none --launches 3")
    (row,) = results(jobs, *EXCHANGE, "--model", model(jobs), *words)["systems"]
    assert row["launch_ms"] == pytest.approx(np.median(np.reshape(row["each_ms"], (3, 2)), axis=1))
    assert row["ms"] == sorted(row["launch_ms"])[1]
    assert "launches" in jobs.shown


def test_the_users_own_gradients_go_over_loopback_even_without_namespaces(jobs):
    np.savez(jobs.cwd / "g.npz", w=gradient(50_000, 0).astype("f2"), b=np.ones(3))
    (jobs.folder / "unshare").write_text("#!/bin/sh\necho not here >&2; exit 1")
    (jobs.folder / "unshare").chmod(0o755)
    path = f"{jobs.folder}:{os.environ['PATH']}"
    words = ["--model", "g.npz", "--codec", "none", "--peers", "none"]
    (row,) = results(jobs, *EXCHANGE, *words, PATH=path)["systems"]
    assert 100_024 < row["sent_bytes"] < 100_200
    assert row["error"] < 0.001
    assert "refuses: not here" in refusal(jobs, *EXCHANGE, "--link", "1gbit", PATH=path)
    assert "every interface" in refusal(jobs, *EXCHANGE, "--peers", "mxnet", PATH=path)


@pytest.mark.parametrize(
    "peers", [[], pytest.param(["gloo", "ddp"], marks=slow)], ids=["alone", "peers"]
)
def test_inside_a_job_rank_0_reports_on_that_job(jobs, peers):
    words = [*EXCHANGE, "--model", model(jobs), "--codec", "none", "--codec", "topk-1%"]
    words += [] if peers else ["--peers", "none"]
    workers, servers = (3, 2) if peers else (2, 1)
    run = [BPSCOMPRESS, "run", f"-n{workers}", f"-s{servers}", "--", BPSCOMPRESS]
    done = jobs.call([*run, *words, "--json", "e.json"])
    assert done.returncode == 0, done.stderr
    assert {line[:3] for line in done.stdout.splitlines()} == {"[0]"}
    found = json.loads((jobs.cwd / "e.json").read_text())
    assert (found["workers"], found["servers"]) == (workers, servers)
    assert list(found["left_out"]) == (["mxnet", "mxnet-2bit"] if peers else [])
    assert all(by_system(found)[system]["error"] < 1e-6 for system in ("none", *peers))
    worker = {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": 1}
    assert "runs inside one" in refusal(jobs, *words, "--link", "1gbit", **worker)
    if peers:
        assert "runs inside one" in refusal(jobs, *run[1:], *words, "--link", "1gbit")


@needs_namespaces
def test_the_error_and_the_bytes_on_the_link_are_the_codecs(jobs):
    words = shlex.split("--link 10gbit --codec onebit --peers none --plot e.png")
    (row,) = results(jobs, *EXCHANGE, "--model", model(jobs), *words)["systems"]
    assert row["error"] == error_by_the_reference(jobs, "onebit")
    assert 1 / 32 < row["sent_bytes"] / MODEL_BYTES < 0.1
    assert_is_a_plot(jobs.cwd / "e.png")


@slow
def test_each_way_in_gives_the_same_result_with_no_server(jobs):
    words = shlex.split("--backend torch --via optimizer hook keras --codec onebit --peers none")
    found = results(jobs, *EXCHANGE, "--model", model(jobs), *words, KERAS_BACKEND="torch")
    assert found["servers"] == 0
    assert [row["error"] for row in found["systems"]] == [
        error_by_the_reference(jobs, "onebit")
    ] * 3
    assert "takes neither -s" in refusal(jobs, *EXCHANGE, *words, "-s", "2")


def test_a_peer_that_fails_is_reported_and_the_others_are_kept(jobs):
    (jobs.folder / "torch.py").write_text("raise ImportError('a broken install')")
    words = ["--model", model(jobs), "--codec", "none", "--peers", "gloo", "--json"]
    done = jobs.call([BPSCOMPRESS, *EXCHANGE, *words], PYTHONPATH=jobs.folder)
    found = json.loads(done.stdout)
    assert done.returncode == 1
    assert list(by_system(found)) == ["none"]
    assert "a broken install" in found["failed"]["gloo"]
    assert "FAILED: gloo" in done.stderr


@needs_namespaces
@pytest.mark.parametrize(
    "number",
    [signal.SIGKILL, *(pytest.param(each, marks=slow) for each in (signal.SIGINT, signal.SIGTERM))],
)
def test_no_process_or_namespace_outlives_the_benchmark(jobs, number):
    words = ["--model", model(jobs), "--link", "1mbit", "--codec", "none", "--peers", "none"]
    with subprocess.Popen([BPSCOMPRESS, *EXCHANGE, *words], env=jobs.env(), cwd=jobs.cwd) as bench:
        children = Path(f"/proc/{bench.pid}/task/{bench.pid}/children")
        wait_until(
            lambda: list(jobs.tmp.glob("**/lr.s")) and len(children.read_text().split()) == 9
        )
        started = children.read_text().split()
        bench.send_signal(number)
    assert bench.returncode in (128 + number, -signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, started)))
    jobs.assert_nothing_is_left()
