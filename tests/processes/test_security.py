"""The secret, junk on the job's own ports, and the limits."""

import contextlib
import json
import os
import random
import re
import select
import socket
import struct
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import zmq

import bpscompress as bps
from bpscompress import _limits
from bpscompress.exchange import wire
from bpscompress.exchange.aggregator import Aggregator
from bpscompress.transport import control, sockets
from jobs import BPSCOMPRESS, assert_all_fail, free_port, processes_using, slow, wait_until
from proxy import Proxy

SECRET = "correct horse battery"
HELLO = control.encode(
    {"type": "hello", "token": "t", "data": False, "attempt": 1}
    | {"resumes": False, "received": 0, "port": 1}
)


def security(secret):
    return {"BPSCOMPRESS_SECRET": secret, "BPSCOMPRESS_INSECURE": int(secret is None)}


def count_until_told():
    print("training", flush=True)
    while not bps.push_pull(np.array([os.path.exists("stop")], "i4"), "stop", False):
        assert (bps.push_pull(np.full(1000, 1.0 + bps.rank()), "w", False) == 3).all()


def greeting(mechanism):
    return b"\xff" + bytes(8) + b"\x7f\x03\x01" + mechanism.ljust(52, b"\0")


GREETINGS = greeting(b"CURVE"), greeting(b"PLAIN")  # for the scheduler's port, and for a server's


def running_job(cluster):
    """Its roles, and the ports of the scheduler and the server."""
    roles = cluster.everyone(count_until_told)
    roles[2].wait_for("training")
    offered = roles[1].output.partition("offers 127.0.0.1:")[2].partition(",")[0]
    return roles, [cluster.variables["DMLC_PS_ROOT_PORT"], int(offered)]


def assert_it_ends_well(cluster, roles):
    (cluster.jobs.cwd / "stop").touch()
    assert [role.wait(60) for role in roles] == [0] * 4


@pytest.mark.parametrize(
    ("theirs", "ours", "told"),
    [
        (SECRET, "wrong horse", "BPSCOMPRESS_SECRET"),
        slow("faults", SECRET, None, re.compile("process has none.*BPSCOMPRESS_INSECURE")),
        slow("faults", None, SECRET, re.compile("scheduler has none.*BPSCOMPRESS_INSECURE")),
    ],
)
def test_a_wrong_secret_is_told_so_and_the_job_goes_on(cluster, theirs, ours, told):
    cluster.variables |= security(theirs) | {"BPSCOMPRESS_PEER_TIMEOUT": 1000}
    roles = [cluster.scheduler(), cluster.server(), cluster.worker(bps.barrier, 0)]
    assert_all_fail([cluster.worker(bps.barrier, 1, **security(ours))], told)
    roles.append(cluster.worker(bps.barrier, 1))
    assert [role.wait(60) for role in roles] == [0] * 4


def test_without_the_secret_nobody_gets_an_answer_or_has_an_effect(cluster):
    """Not even with the listeners' public key, which is all that CURVE itself asks for."""
    cluster.variables["BPSCOMPRESS_SECRET"] = SECRET
    roles, ports = running_job(cluster)
    (public, _), own = sockets._key_pairs(SECRET)
    kinds = ("inquire", "leave", "fail", "enter")
    messages = [
        HELLO,
        *(control.encode({"type": kind, "reason": "x", "rank": 0}) for kind in kinds),
    ]

    def answers(port, keys, password=None):
        with zmq.Context() as context, context.socket(zmq.DEALER) as caller:
            caller.linger = 0
            if keys:
                caller.curve_serverkey, (caller.curve_publickey, caller.curve_secretkey) = (
                    public,
                    keys,
                )
            if password:
                caller.plain_username, caller.plain_password = b"worker", password
            caller.connect(f"tcp://127.0.0.1:{port}")
            for message in [*messages, wire.header(wire.PUSH), b""]:
                with contextlib.suppress(zmq.Again):
                    caller.send(message, zmq.DONTWAIT)
            return caller.poll(30_000 if keys is own else 300)

    assert not any(answers(port, keys) for port in ports for keys in (None, zmq.curve_keypair()))
    assert not answers(ports[1], None, SECRET.encode())
    assert answers(ports[0], own)
    assert_it_ends_well(cluster, roles)


@pytest.mark.parametrize("secret", [None, SECRET])
def test_with_a_secret_the_wire_does_not_show_what_is_said(cluster, secret):
    """A relay stands between a worker and the scheduler, which hears the tensors' names."""
    seen = bytearray()

    def relay():
        inner, _ = listener.accept()
        with inner, socket.create_connection(("127.0.0.1", port)) as outer:
            while ready := select.select([inner, outer], [], [], 60)[0]:
                if not (data := ready[0].recv(65536)):
                    return
                seen.extend(data)
                (outer if ready[0] is inner else inner).sendall(data)

    def work():
        bps.push_pull(np.ones(1), "confidential")

    cluster.variables |= security(secret)
    port = cluster.variables["DMLC_PS_ROOT_PORT"]
    cluster.scheduler().wait_for("listens")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        cluster.server()
        cluster.worker(work, 0)
        cluster.worker(work, 1, DMLC_PS_ROOT_PORT=listener.getsockname()[1])
        assert [role.wait(60) for role in cluster.roles] == [0] * 4
    assert len(seen) > 500
    assert (b"confidential" in seen) == (secret is None)


@contextlib.contextmanager
def behind_a_relay(cluster, work, edit):
    """A job whose workers reach their server through `edit`. Gives the server's own port."""
    with Proxy(port := free_port()) as relay:
        relay.edit = edit
        options = "--port", str(port), "--public-address", f"localhost:{relay.port}"
        cluster.scheduler()
        cluster.start([BPSCOMPRESS, "server", *options], DMLC_ROLE="server")
        for rank in range(2):
            cluster.worker(work, rank)
        yield port
        assert [role.wait(60) for role in cluster.roles] == [0] * 4


def exchange_words():
    values = np.frombuffer(b"gradient" * 500_000, "f4")
    for _ in range(3):
        np.testing.assert_array_equal(bps.push_pull(values.copy(), "confidential"), values)


@pytest.mark.parametrize("secret", [None, SECRET])
def test_nor_does_the_wire_to_a_server(cluster, secret):
    seen = {False: bytearray(), True: bytearray()}
    cluster.variables |= security(secret)
    with behind_a_relay(cluster, exchange_words, lambda data, way: seen[way].extend(data) or data):
        pass
    assert all(len(each) > 24e6 for each in seen.values())
    shown = b"confidential" in seen[False], *(b"gradient" in each for each in seen.values())
    assert shown == (secret is None,) * 3


def exchange_with_one_bit_flipped(cluster, is_target, at):
    """In the first bytes on their way that `is_target` picks."""
    spoilt = []

    def spoil(data, is_back):
        if spoilt or not is_target(data, is_back):
            return data
        spoilt.append(data)
        return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]

    cluster.variables |= security(SECRET)
    with behind_a_relay(cluster, exchange_words, spoil):
        pass
    assert spoilt


@pytest.mark.parametrize("is_back", [False, True])
def test_a_payload_that_is_altered_on_its_way_is_sent_again(cluster, is_back):
    exchange_with_one_bit_flipped(
        cluster, lambda x, way: way == is_back and len(x) >= 60_000, 30_000
    )
    assert "altered on its way" in "".join(role.output for role in cluster.roles)


def test_so_is_a_greeting(cluster):
    def follows_zeromqs_handshake(data, is_back):
        return not (is_back or len(data) < 250 or b"HELLO" in data or b"INITIATE" in data)

    exchange_with_one_bit_flipped(cluster, follows_zeromqs_handshake, 150)


def test_a_recording_of_a_workers_connection_gets_no_welcome(cluster):
    recordings = {}

    def record(data, is_back):
        if not is_back:
            recordings.setdefault(threading.get_ident(), []).append(data)
        return data

    cluster.variables |= security(SECRET)
    with behind_a_relay(cluster, count_until_told, record) as port:
        cluster.roles[2].wait_for("training")
        for recording in [*recordings.values()]:
            with socket.create_connection(("127.0.0.1", port), 20) as caller:
                for data in recording[:8]:
                    with contextlib.suppress(ConnectionError):
                        caller.sendall(data)
                    select.select([], [], [], 0.02)
                with pytest.raises(ConnectionError):  # as for any stranger who talks
                    caller.sendall((b"\x03" + struct.pack(">Q", 60_000) + bytes(60_000)) * 1000)
        (cluster.jobs.cwd / "stop").touch()


@pytest.mark.parametrize("secret", [slow("faults", None), SECRET])
def test_junk_on_the_schedulers_and_the_servers_port_disturbs_nothing(cluster, secret):
    cluster.variables |= security(secret)
    roles, ports = running_job(cluster)
    rng = random.Random(0)
    join = {"role": "worker", "release": bps.__version__, "host": "", "pid": 1, "machines": 2}
    framed = [
        b"",
        rng.randbytes(99),
        b"BPSC\1\0{}",
        control.encode({})[:-1],
        wire.header(wire.PUSH),
        HELLO,  # so that what follows is read
    ]
    framed += [
        control.encode({"type": kind, "reason": "x", "request": join | {"servers": 1} | extra})
        for kind in ("join", "fail", "leave", "hello", "enter", "died")
        for extra in ({}, {"local_size": 10**15}, {"rank": []})
    ]
    with contextlib.ExitStack() as stack:
        context = stack.enter_context(zmq.Context())
        for port, own in zip(ports, GREETINGS if secret else [greeting(b"NULL")] * 2, strict=True):
            huge = [own + b"\x06" + struct.pack(">Q", size) for size in (7 << 30, 2**63)]
            raw = [b"", b"GET / HTTP/1.1\r\n\r\n", own, *huge]
            raw += [start + rng.randbytes(rng.randrange(300)) for start in [b"", b"\xff", own] * 20]
            for junk in raw:
                caller = stack.enter_context(socket.create_connection(("127.0.0.1", port), 20))
                caller.sendall(junk)
                while junk in huge and caller.recv(4096):
                    pass  # until it hangs up, without waiting for such a message
            stray = stack.enter_context(context.socket(zmq.DEALER))
            stray.linger = 0
            stray.connect(f"tcp://127.0.0.1:{port}")
            for junk in framed:
                with contextlib.suppress(zmq.Again):
                    stray.send(junk, zmq.DONTWAIT)
            stray.poll(500)
    assert_it_ends_well(cluster, roles)


def peak_megabytes(role):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{role.pid}/status").read_text())[1]) / 1e3


def waiting_or_running_job(cluster, running):
    """The scheduler, the server, and their ports, with the peaks of their memory forgotten."""
    roles = [cluster.scheduler(), cluster.server(), cluster.worker(count_until_told, 0)]
    if running:
        roles.append(cluster.worker(count_until_told, 1))
    roles[2].wait_for("training" if running else "waiting for worker 1")
    roles[1].wait_for("offers")
    for role in roles[:2]:
        Path(f"/proc/{role.pid}/clear_refs").write_text("5")
    offered = re.search(r"offers 127.0.0.1:(\d+)", roles[1].output)[1]
    return roles[:2], [cluster.variables["DMLC_PS_ROOT_PORT"], int(offered)]


def accepted_bytes(port, start, piece, most=100 << 20):
    """How much of `start`, and then `piece` again and again, goes out before it hangs up."""
    sent = 0
    caller = socket.create_connection(("127.0.0.1", port), 20)
    with caller, contextlib.suppress(ConnectionError):
        caller.sendall(start)
        while sent < most:
            caller.sendall(piece)
            sent += len(piece)
    return sent


def test_a_stranger_cannot_fill_memory_with_a_long_frame_or_with_many(cluster):
    listeners, ports = waiting_or_running_job(cluster, running=True)
    before = [peak_megabytes(role) for role in listeners]
    old_greeting, zeros = b"\xff" + bytes(8) + b"\x7f\x01\x05\0\0", bytes(1 << 16)
    lengths = [60 << 20, 5 << 30, _limits.DATA_PIECE_BYTES]
    for port, own in zip(ports, GREETINGS, strict=True):
        floods = [(own + b"\x06" + struct.pack(">Q", n), zeros) for n in lengths]
        for start in (own, old_greeting):  # each frame says that another follows
            floods.append((start, b"\x03" + struct.pack(">Q", 8000) + bytes(8000)))
        for flood in floods:
            assert accepted_bytes(port, *flood) < 20 << 20  # most of it lies in TCP's buffers
    for role, peak in zip(listeners, before, strict=True):
        assert peak_megabytes(role) - peak < 8
    assert_it_ends_well(cluster, cluster.roles)


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.slow("faults")
def test_nor_with_many_connections_that_each_hold_back_the_end_of_a_frame(cluster, running):
    listeners, ports = waiting_or_running_job(cluster, running)
    before = [peak_megabytes(role) for role in listeners]
    lengths = _limits.CONTROL_PIECE_BYTES, _limits.DATA_PIECE_BYTES
    with contextlib.ExitStack() as stack:
        for port, length, own in zip(ports, lengths, GREETINGS, strict=True):
            for _ in range(100):
                caller = stack.enter_context(socket.create_connection(("127.0.0.1", port), 20))
                with contextlib.suppress(ConnectionError):
                    caller.sendall(own + b"\x06" + struct.pack(">Q", length))
                    caller.sendall(bytes(length - 1))
                    while length > 1 << 20 and caller.recv(4096):
                        pass  # until the server hangs up
        grown = [peak_megabytes(role) - peak for role, peak in zip(listeners, before, strict=True)]
    assert max(grown) < 15, grown
    if not running:
        cluster.worker(count_until_told, 1)
    assert_it_ends_well(cluster, cluster.roles)


@pytest.mark.parametrize("secret", [slow("faults", None), SECRET])
def test_messages_longer_than_a_frame_arrive_whole(run, secret):
    def work():
        bps.declare("w", compressor="topk", k="100%")
        values = np.random.default_rng(0).integers(-99, 99, 5_000_000).astype("f4")
        for name, dtype in (("w", "f4"), ("half", "f2")):
            total = bps.push_pull((values * (1 + bps.rank())).astype(dtype), name, False)
            np.testing.assert_array_equal(total, 3 * values)
        names = [f"{i:\N{SNOWMAN}>4000}" for i in range(40)]  # 24 kB each, to the scheduler
        handles = [bps.push_pull_async(np.full(1, i), n, False) for i, n in enumerate(names)]
        assert [handle.wait()[0] for handle in handles] == list(range(0, 80, 2))

    run(work, BYTEPS_PARTITION_BYTES=2147483647, **security(secret))


def test_runs_secret_is_new_each_time_and_on_no_command_line_and_in_no_log(cluster):
    def work():
        Path(f"secret{os.getppid()}").write_text(os.environ["BPSCOMPRESS_SECRET"])
        bps.barrier()
        print("training")
        wait_until(lambda: os.path.exists("stop"))
        raise OSError

    command = [BPSCOMPRESS, "run", "-n2", *cluster.jobs.worker_command(work)]
    launchers = [cluster.start(command, BYTEPS_LOG_LEVEL="TRACE") for _ in range(2)]
    for launcher in launchers:
        launcher.wait_for("training")
    pids = processes_using(cluster.jobs.tmp)
    public = "".join(Path(f"/proc/{pid}/cmdline").read_text() for pid in pids)
    inodes = {os.readlink(fd)[8:-1] for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [
        row.split()
        for table in Path("/proc/net").glob("tcp*")
        for row in table.read_text().splitlines()[1:]
    ]
    listening = [row[1] for row in rows if row[3] == "0A" and row[9] in inodes]
    assert [address.partition(":")[0] for address in listening] == ["0100007F"] * 4
    (cluster.jobs.cwd / "stop").touch()
    public += "".join(launcher.ended()[1] for launcher in launchers)
    secrets = {path.read_text() for path in cluster.jobs.cwd.glob("secret*")}
    assert len(secrets) == 2
    assert not any(len(secret) < 32 or secret in public for secret in secrets)


@contextlib.contextmanager
def refused_without_allocating(kind, message):
    tracemalloc.start()
    try:
        with pytest.raises(kind, match=message):
            yield
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_calls_past_the_limits_are_refused_before_any_allocation_and_the_job_goes_on(run):
    def work():
        # A file that is all one hole takes no room.
        huge = np.memmap(f"hole{bps.rank()}", "f4", "w+", shape=_limits.TENSOR_BYTES // 4 + 1)
        os.remove(f"hole{bps.rank()}")
        bps.declare("w", compressor="topk", k=1, ef="vanilla")
        for call in (bps.push_pull, bps.broadcast):
            with refused_without_allocating(bps.ConfigError, r"^w: .*bytes.*limit"):
                call(huge, "w")
            with refused_without_allocating(bps.ConfigError, "partitions.*limit"):
                call(huge[: 1 << 30], "w")
        with refused_without_allocating(bps.ConfigError, "bytes.*limit"):
            bps.allgather(huge[: None if bps.rank() else 1], "g")
        with pytest.raises(bps.ConfigError, match=r"4,097.*4,096"):
            bps.push_pull(np.ones(1), "x" * 4097)
        assert bps.push_pull(np.ones(1), "\N{SNOWMAN}" * 4096) == 1

        _limits.NAMES = 5
        for name in "ab":
            bps.push_pull(np.ones(1), name)
        with pytest.raises(bps.ConfigError, match=r"^c: .*5 names"):
            bps.push_pull(np.ones(1), "c")
        assert bps.push_pull(np.ones(1), "a") == 1

    run(work, BYTEPS_PARTITION_BYTES=1000)


@pytest.mark.parametrize(
    ("change", "partition", "message"),
    [
        ({3: [1 << 40]}, 0, "bytes.*limit"),
        ({3: [1 << 30], 4: 4}, 0, "partitions.*limit"),
        ({0: "x" * 5000}, 0, "characters"),
        ({2: "object"}, 0, "no such tensor"),
        ({}, 1, "partition 1"),
        ({3: [1 << 28], 4: 1 << 30}, 0, " 3 bytes"),
    ],
)
def test_a_server_checks_the_limits_for_itself(change, partition, message):
    fields = ["w", "push_pull", "float32", [10], 4000, 0, "topk k=1 ef=vanilla", True, None]
    signature = json.dumps([change.get(i, field) for i, field in enumerate(fields)]).encode()
    data = wire.header(wire.DEFINE, len(signature)) + signature
    data += wire.header(wire.PUSH, 3, 0, partition) + b"abc"
    with refused_without_allocating(bps.JobError, f"^worker 0 .*{message}"):
        Aggregator(["worker 0"], "portable", None).receive(0, memoryview(data), 0.0)


def test_too_few_file_descriptors_are_named_instead_of_waited_for(cluster):
    script = f"ulimit -n 200; {BPSCOMPRESS} scheduler"
    status, output = cluster.start(["sh", "-c", script], DMLC_NUM_WORKER=500).ended()
    assert status == 2
    assert "ulimit -n" in output
