"""What is fuzzed. Each case makes sound input at random, damages it in several ways, and feeds it
in. It may be accepted or refused with one of the package's errors; all else is a failure."""

import ctypes
import hashlib
import importlib.util
import json
import os
import struct
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

# The sanitized build must be in place before the package asks for its own.
SPEC = importlib.util.spec_from_file_location("bpscompress.compression._kernels", sys.argv[1])
KERNELS = sys.modules[SPEC.name] = importlib.util.module_from_spec(SPEC)
SPEC.loader.exec_module(KERNELS)

import bpscompress as bps  # noqa: E402
from bpscompress.checkpoint import files, loading  # noqa: E402
from bpscompress.checkpoint.contents import Contents, file_name  # noqa: E402
from bpscompress.checkpoint.manifest import Manifest  # noqa: E402
from bpscompress.compression.partition import Partition  # noqa: E402
from bpscompress.exchange import records, wire  # noqa: E402
from bpscompress.exchange import signature as calls  # noqa: E402
from bpscompress.exchange.aggregator import Aggregator  # noqa: E402
from bpscompress.settings import Cluster  # noqa: E402
from bpscompress.transport import control  # noqa: E402
from bpscompress.transport.link import room  # noqa: E402
from bpscompress.transport.membership import Membership  # noqa: E402

DAMAGES = 12  # in each case
ODD_VALUES = [None, True, -1, 0, 1, 2**31, 2**64, 0.5, "", "x", "float64", [], [[]], [-1], {}]

outcomes: Counter[str] = Counter()


@contextmanager
def judged() -> Iterator[None]:
    try:
        yield
        outcomes["accepted"] += 1
    except bps.Error:
        outcomes["refused"] += 1


def damaged(rng: Random, data: bytes) -> bytes:
    """Headers lie at the front and packed indices at the back, so both ends get more."""
    out = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5, 30])):
        near = min(int(rng.expovariate(1 / 16)), len(out))
        at = rng.choice([near, len(out) - near, rng.randint(0, len(out))])
        length = min(rng.choice([1, 1, 2, 4, 8, 64]), len(out) - at)
        match rng.randrange(20):
            case 0:
                del out[at:]
            case 1:
                out[at:at] = rng.randbytes(rng.randint(1, 40))
            case 2 | 3 | 4 | 5:
                out[at : at + length] = rng.choice([b"\0", b"\xff", b"\x7f", b"\x80"]) * length
            case 6 | 7 | 8 | 9:
                out[at : at + length] = rng.randbytes(length)
            case 10 | 11 | 12:  # keeps the number of set bits, which Elias-Fano's decoder counts
                out[at : at + length] = out[at : at + length][::-1]
            case _ if length:
                out[at] ^= 1 << rng.randrange(8)
    return bytes(out)


def with_odd_value(rng: Random, tree: Any) -> Any:
    if not isinstance(tree, list | dict) or not tree or rng.random() < 0.05:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    changed = tree.copy()
    changed[key] = with_odd_value(rng, tree[key])
    return changed


def exactly(data: bytes) -> memoryview:
    """With no spare byte behind it, as `bytes` has."""
    return np.frombuffer(data, np.uint8).copy().data


def some_signature(rng: Random, call: str = calls.SUM) -> calls.Signature:
    size = rng.choice([rng.randrange(70), rng.randrange(3000), rng.randrange(20_000)])
    k, block = rng.choice(["1", "7", "1%", "30%", "100%"]), rng.choice([1, 31, 32, 256, 5000])
    values = "values=" + rng.choice(["float32", "float16", "bfloat16"])
    levels = f"k={rng.choice([1, 2, 5, 127])} partition={rng.choice(['linear', 'natural'])}"
    spec = rng.choice(
        [
            *("none", values, "onebit", f"onebit scaling=true block={block}"),
            *("onebit scaling=true", f"randomk k={k} {values}", *[f"topk k={k} {values}"] * 3),
            f"quantize bits={rng.choice([4, 8])} block={block}",
            *[f"chunked k={k} bits={rng.choice([1, 2])} block={block}"] * 2,
            *(f"dithering {levels}", "dithering k=32767 normalize=l2"),
        ]
    ) + rng.choice(["", " ef=vanilla", " ef=vanilla momentum=nesterov mu=0.9"])
    dtype = rng.choice(["float32"] * 4 + ["float16", "float16", "float64", "int8", "uint64"])
    return calls.Signature("w", call, dtype, (size,), 1 << 20, 0, spec, rng.random() < 0.5)


def some_payload(rng: Random, signature: calls.Signature, kernels: str) -> bytes:
    partition = Partition(signature.layout, 0, kernels)
    x = np.random.default_rng(rng.getrandbits(32)).standard_normal(partition.size) * 50
    x[: rng.choice([0, 0, partition.size // 2, partition.size])] = 0
    x = np.frombuffer(rng.randbytes(partition.nbytes), signature.dtype) if rng.random() < 0.1 else x
    payload = room(partition.payload_size)
    partition.encode(np.abs(x).astype(signature.dtype), payload, None)
    return bytes(payload)


def payloads(rng: Random) -> None:
    signature, kernels = some_signature(rng), rng.choice(KERNELS.available())
    sound = some_payload(rng, signature, kernels)
    for _ in range(DAMAGES):
        payload, partition = exactly(damaged(rng, sound)), Partition(signature.layout, 0, kernels)
        with judged():
            partition.decode(payload, np.empty(partition.size, signature.dtype), divisor=3)
        if signature.dtype.startswith("float"):
            with judged():
                result = room(partition.payload_size)
                partition.reduce([exactly(sound), payload, payload], result, 0.1, 1)


def data_messages(rng: Random) -> None:
    call = rng.choice([calls.SUM] * 4 + [calls.SAVE, calls.LOAD, "broadcast", "allgather"])
    signature, kernels = some_signature(rng, call), rng.choice(KERNELS.available())
    bodies = [some_payload(rng, signature, kernels)] * 2
    if call in (calls.SAVE, calls.LOAD):
        form = records.RecordLayout.of(signature.layout.spec, signature.layout.size, on_server=True)
        bodies = [rng.randbytes(form.size if call == calls.LOAD else 0), b""]
    for _ in range(DAMAGES):
        definition, way = signature.encoded, rng.randrange(4)
        if way == 0:
            definition = json.dumps(with_odd_value(rng, json.loads(definition))).encode()
        aggregator, same_damage = Aggregator(["a", "b"], kernels, lambda *_: None), rng.random()
        with judged():
            for rank, body in enumerate(bodies):
                define = wire.header(wire.DEFINE, len(definition)) + definition
                push = wire.header(wire.PUSH, len(body), flags=wire.LR_HERE, lr=0.1) + body
                # Damage that is the same on both gets past their comparison.
                define = damaged(Random(same_damage), define) if way == 1 else define
                push = damaged(Random(same_damage), push) if way > 1 else push
                for finished in aggregator.receive(rank, exactly(define + push), 0.0):
                    entry = finished.reduce()
                    for each in range(2):
                        list(wire.entries(memoryview(finished.share(entry, each))))
            aggregator.longest_wait(1.0)


def other_entries(rng: Random) -> None:
    """Those that withdraw a push, forget a name, and look for workers that block each other."""
    signature, kernels = some_signature(rng), rng.choice(KERNELS.available())
    waits, counts = [["w", 1, calls.SUM]], [rng.randrange(3)]
    for _ in range(DAMAGES):
        script = [
            (0, wire.DEFINE, signature.encoded),
            (0, wire.PUSH, some_payload(rng, signature, kernels)),
            *((rank, wire.BLOCKED, waits) for rank in range(2)),
            *((rank, wire.COUNTS, counts) for rank in range(2)),
            (0, wire.WITHDRAW, b""),
            (0, wire.FORGET, b""),
        ]
        aggregator = Aggregator(["a", "b"], kernels, lambda *_: None)
        victim = rng.randrange(2, len(script))
        with judged():
            for number, (rank, kind, body) in enumerate(script):
                is_odd = number == victim and rng.random() < 0.5
                if isinstance(body, list):
                    body = json.dumps(with_odd_value(rng, body) if is_odd else body).encode()
                entry = wire.header(kind, len(body), flags=rng.choice([0, wire.OPTIONAL])) + body
                entry = damaged(rng, entry) if number == victim and not is_odd else entry
                aggregator.receive(rank, exactly(entry), 0.0)
            aggregator.leave(1)


def control_messages(rng: Random) -> None:
    cluster = rng.choice([Cluster("h", 1, 1, 1), Cluster("h", 1, 0, 0, 1)])
    request = {"release": bps.__version__, "host": "h", "pid": 1, "rank": 0, "local_rank": 0}
    request |= {key: getattr(cluster, key) for key in ("machines", "servers", "workers")}
    script = [
        (b"w", {"type": "join", "request": request | {"role": "worker", "local_size": 1}}),
        (b"s", {"type": "join", "request": request | {"role": "server", "endpoint": "e"}}),
        (b"?", {"type": "inquire"}),
        (b"w", {"type": "place", "requests": [["w", [10, 5], True]]}),
        (b"w", rng.choice([{"type": "leave"}, {"type": "fail", "reason": "x", "lost": True}])),
    ]
    for _ in range(DAMAGES):
        membership, victim = Membership(cluster), rng.randrange(len(script))
        for number, (peer, message) in enumerate(script):
            data = control.encode(message)
            if number == victim:
                odd = data[: data.index(b"{")] + json.dumps(with_odd_value(rng, message)).encode()
                data = odd if rng.random() < 0.7 else damaged(rng, data)
            if decoded := control.decode(data):
                for _, answer in membership.receive(peer, decoded):
                    control.encode(answer)
        outcomes["accepted" if membership.finished else "refused"] += 1


def checkpoints(rng: Random) -> None:
    """With a checksum that fits, or nothing would get past it."""
    tensor = records.StateLayout(some_signature(rng).layout, True)
    first = Manifest(2, [tensor], {"notes": {"0": {"unit": 1.0}}}).encode()
    contents = Contents.of(2, [tensor], {"0": 8})
    contents.parts = f"bpscompress.{'0' * 16}"
    contents.files = {file_name("worker", rank, 0): "0" * 64 for rank in range(2)}
    samples = (first, bytes(2 * tensor.size(False) + tensor.size(True))), (contents.encode(), b"")
    for _ in range(DAMAGES):
        version = rng.choice([1, 2])
        manifest, body = samples[version - 1]
        odd = json.dumps(with_odd_value(rng, json.loads(manifest))).encode()
        text = odd if rng.random() < 0.7 else damaged(rng, manifest)
        content = b"BPSSTATE" + struct.pack("<IQ", version, len(text)) + text + body
        with TemporaryDirectory() as folder, ExitStack() as stack, judged():
            Path(folder, files.INDEX).write_bytes(content + hashlib.sha256(content).digest())
            loading.open_checkpoint(folder, stack)


def overrun() -> None:
    """Hands a decoder a buffer that is shorter than it claims."""
    partition = Partition(calls.Signature("w", calls.SUM, "int8", (64,), 64).layout, 0, "portable")
    payload, short = room(partition.payload_size), np.empty(60, np.int8)
    partition.encode(np.ones(64, np.int8), payload, None)
    partition.decode(payload, np.asarray((ctypes.c_int8 * 64).from_address(short.ctypes.data)))


def run_case(target: Callable[[Random], None], label: str) -> None:
    with np.errstate(all="ignore"):
        target(Random(label))


def main(progress: str, seed: int, first: int, cases: int) -> None:
    if cases < 0:
        overrun()
        return
    note = os.open(progress, os.O_WRONLY | os.O_CREAT)  # a sanitizer's report ends the process
    for target in (payloads, data_messages, other_entries, control_messages, checkpoints):
        outcomes.clear()
        for case in range(first, first + cases):
            os.pwrite(note, f"{case:<20}".encode(), 0)
            # A new thread has new scratch buffers, which are no larger than this case needs.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(run_case, target, f"{seed}/{case}").result()
        print(f"{target.__name__}: {outcomes['accepted']} accepted, {outcomes['refused']} refused")


if __name__ == "__main__":
    main(sys.argv[2], *map(int, sys.argv[3:]))
