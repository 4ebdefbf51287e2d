"""The torch backend with a secret."""

import socket
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from ways import going

import bpscompress as bps
from bpscompress.transport import sealing
from jobs import APART, assert_all_fail
from ranks import variables_for
from rounds import SMALL_PARTITIONS, all_codecs, assert_all_codecs_follow_the_arithmetic

pytestmark = pytest.mark.xdist_group("torch")
SECRET = "a phrase of some length"


def on_the_wire(watch):
    """Shows `watch` each array that this rank gives to Gloo, and whether it holds the sizes."""
    from bpscompress.transport.gloo import Gloo

    start = Gloo._start

    def watched(self, group, received, sent, *rest):
        if sent.numel():
            watch(sent.numpy(), group is self._sizes)
        return start(self, group, received, sent, *rest)

    return mock.patch.object(Gloo, "_start", watched)


@contextmanager
def recording(seen):
    """Adds to `seen` all that this rank sends, through Gloo or through its own connections."""
    send = socket.socket.sendmsg

    def recorded(self, parts, *rest):
        count = send(self, parts, *rest)
        seen.extend(b"".join(parts)[:count])
        return count

    through_gloo = on_the_wire(lambda sent, _: seen.extend(sent.tobytes()))
    with through_gloo, mock.patch.object(socket.socket, "sendmsg", recorded):
        yield


@pytest.mark.slow("pytorch")
@pytest.mark.parametrize("way", ["cables", "both", "gloo"])
def test_every_codec_follows_the_arithmetic(two, way):
    results = two.run(going(way, all_codecs), 3, BPSCOMPRESS_SECRET=SECRET, **SMALL_PARTITIONS)
    assert_all_codecs_follow_the_arithmetic(results)


@pytest.mark.parametrize("secret", ["", SECRET])
@pytest.mark.parametrize("way", ["cables", "gloo"])
def test_the_wire_shows_no_payload_object_or_name(two, secret, way):
    def work():
        seen, values = bytearray(), np.frombuffer(b"gradient" * 2_000_000, "f4")
        with recording(seen):
            np.testing.assert_array_equal(bps.push_pull(values.copy(), "tensor's name"), values)
            assert bps.allgather_object("an object") == ["an object"] * 2
            bps.barrier()
        return [word in seen for word in (b"gradient", b"tensor's name", b"an object")]

    shown = np.any(two.run(going(way, work), BPSCOMPRESS_SECRET=secret), axis=0)
    assert shown.tolist() == [not secret] * 3


def test_no_two_jobs_send_the_same_bytes(two):
    def work():
        firsts = []
        for _ in range(2):
            bps.shutdown()
            seen = []
            with on_the_wire(lambda sent, _, seen=seen: seen.append(sent.tobytes())):
                bps.init()
            firsts += seen[0][:24], seen[0][24:]  # the same zeros, for each rank
        return firsts

    first, second = two.run(work, BPSCOMPRESS_SECRET=SECRET, **APART)
    assert len({*first, *second}) == 8


@pytest.mark.parametrize("sizes", [False, True])
@pytest.mark.parametrize("replay", [False, True])
def test_a_message_that_is_altered_or_replayed_fails_the_job(two, sizes, replay):
    def work():
        earlier = {}

        def meddle(sent, are_sizes):
            if bps.rank() == 1 and are_sizes == sizes:
                if replay:
                    sent[:] = earlier.setdefault(len(sent), sent.copy())
                else:
                    sent[0] ^= 1

        def train():
            for _ in range(100):
                assert (bps.push_pull(np.ones(1000), "w") == 1).all()

        with on_the_wire(meddle), pytest.raises(bps.JobError) as caught:
            train()
        return str(caught.value)

    told, _ = two.run(going("gloo", work), BPSCOMPRESS_SECRET=SECRET)
    assert "a message from worker 1 " in told
    assert "altered, repeated or reordered" in told


def test_a_record_opens_only_in_its_own_place_however_often_the_keys_change(monkeypatch):
    monkeypatch.setattr(sealing, "_RECORDS_PER_KEY", 2)

    def seal(rank, job=b"job", purpose="data"):
        return sealing.Seal(SECRET, job, purpose, rank, ["first", "second"])

    plain, sender, receiver = np.arange(50, dtype="u1"), seal(0), seal(1)
    records = [sender.wrap(plain, [0, 50]) for _ in range(5)]
    assert len({record.tobytes() for record in records}) == 5
    assert all((receiver.unwrap(record, [50, 0]) == plain).all() for record in records)
    misplaced = [(seal(1), record, [50, 0]) for record in records[1:]]
    misplaced += [(each, records[0], [50, 0]) for each in (seal(1, b"2"), seal(1, purpose="sizes"))]
    for opener, record, lengths in [*misplaced, (seal(0), records[0], [0, 50])]:
        with pytest.raises(bps.JobError, match="altered"):
            opener.unwrap(record, lengths)


@pytest.mark.slow("pytorch")
@pytest.mark.parametrize(
    ("odd", "told"), [("another long phrase", "is not that of worker"), (None, ") has none")]
)
def test_ranks_whose_secrets_differ_all_say_so_as_they_join(cluster, odd, told):
    cluster.variables, command = {}, cluster.jobs.worker_command(lambda: print("joined"))
    for own, secret in zip(variables_for(3), (SECRET, SECRET, odd), strict=True):
        cluster.start(command, BPSCOMPRESS_SECRET=secret, **own)
    assert_all_fail(cluster.roles, "BPSCOMPRESS_SECRET", told, "worker 2 (", "Set the same one")
    assert not any("joined\n" in role.output for role in cluster.roles)
