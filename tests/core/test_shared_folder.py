"""Who writes and reads which part of a checkpoint, where all, some or none see the folder."""

import contextlib
import os
import shutil
from unittest import mock

import numpy as np
from numpy.testing import assert_array_equal

import bpscompress as bps
from bpscompress.checkpoint import files
from bpscompress.exchange.pipeline import Pipeline
from bpscompress.transport.cables import Cable
from forked import torch_is_slow
from interrupting import contents_of
from jobs import APART, needs_namespaces
from reference import CODECS, STATEFUL, gradient

SIZE, PIECES = 300_000, {"BYTEPS_PARTITION_BYTES": 200_000}


def step(number):
    """With names of the whole job, and of a group without rank 0."""
    job = bps.default_job()
    results = []
    for group in (x for x in (job, job.group(range(1, job.size))) if x.is_member):
        group.declare("w", **CODECS["onebit"], **STATEFUL)
        results.append(group.push_pull(gradient(SIZE, bps.rank(), number), "w"))
    return results


def blind(*ranks):
    is_remote = bps.rank() in ranks
    return (
        mock.patch.object(files, "find_parts", return_value=None)
        if is_remote
        else contextlib.nullcontext()
    )


@contextlib.contextmanager
def traffic():
    """The bytes between this worker and the servers of other processes, and its own server's."""
    counts, engine = [], bps.default_job().engine
    if engine.backend == "torch":
        from bpscompress.transport.gloo import Gloo

        def start(self, data, sent, due, plain=Gloo.start_exchange):
            counts.extend([*sent, *due])
            return plain(self, data, sent, due)

        def write(self, data, plain=Cable.send):
            counts.append(len(data))
            plain(self, data)

        def read(self, plain=Cable.read):
            messages = [*plain(self)]
            counts.extend(map(len, messages))
            return messages

        with (
            mock.patch.object(Gloo, "start_exchange", start),
            mock.patch.multiple(Cable, send=write, read=read),
        ):
            yield counts
        return

    def send(server, data, plain=engine._link.send):
        counts.append(len(data))
        plain(server, data)

    def receive(self, message, plain=Pipeline._receive):
        counts.append(len(message.data))
        plain(self, message)

    with (
        mock.patch.object(engine._link, "send", send),
        mock.patch.object(Pipeline, "_receive", receive),
    ):
        yield counts


@torch_is_slow
def test_a_checkpoint_is_the_same_whoever_sees_the_folder_and_if_all_do_it_spares_rank_0(
    backend, tmp_path, request
):
    cases = {"all": (), "some": (2,), "none": (1, 2)}

    def work():
        bps.default_job().registry.arrays_of("own")["own_rank"] = np.full(5, bps.rank())
        step(0)
        moved = {}
        for case, remote in cases.items():
            with blind(*remote), traffic() as counts:
                bps.save_state(tmp_path / case)
            moved["save", case] = sum(counts)
        expected = step(1)
        for case, remote in cases.items():
            bps.default_job().registry.arrays_of("own").clear()
            with blind(*remote), traffic() as counts:
                bps.load_state(tmp_path / "some")
            moved["load", case] = sum(counts)
            assert_array_equal(step(1), expected)
            assert {*bps.default_job().registry.arrays_of("own")["own_rank"]} == {bps.rank()}
        return moved

    moved = backend(work, 3, **PIECES | APART)[0]
    assert (
        contents_of(tmp_path / "all")
        == contents_of(tmp_path / "some")
        == contents_of(tmp_path / "none")
    )
    for call in ("save", "load"):
        assert moved[call, "none"] > 2 * 8 * SIZE
        # Rank 0 is a server too under torchrun, and carries no record of a group that it is not in.
        is_a_server = request.node.callspec.params["backend"] == "torch"
        assert moved[call, "all"] < (4 * SIZE if is_a_server else 30_000)


def test_an_incomplete_copy_of_the_folder_on_another_host_is_passed_over(run):
    def work():
        step(0)
        bps.save_state("a")
        expected = step(1)
        if bps.rank() == 1:
            shutil.copytree("a", "copy", ignore=shutil.ignore_patterns("*.worker-1-*"))
        bps.load_state("copy" if bps.rank() else "a")
        assert_array_equal(step(1), expected)

    run(work)


@needs_namespaces
def test_a_worker_with_a_disk_of_its_own_leaves_nothing_on_it(cluster):
    folder = cluster.jobs.cwd / "a"
    folder.mkdir()

    def work():
        step(0)
        bps.save_state(folder)
        expected = step(1)
        bps.load_state(folder)
        assert_array_equal(step(1), expected)
        assert bool(os.listdir(folder)) == (bps.rank() == 0)

    apart = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(folder)]
    command = [*apart, *cluster.jobs.worker_command(work)]
    roles = [cluster.scheduler(), cluster.server(), cluster.worker(work, 0)]
    roles.append(cluster.start(command, DMLC_ROLE="worker", DMLC_WORKER_ID=1))
    assert [role.ended()[0] for role in roles] == [0] * 4
