"""The kernels as they are built for 64-bit Arm, run under QEMU. This shows bits, and no speed."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from remote import RemoteKernel

import bpscompress as bps
from bpscompress.compression import _kernels
from bpscompress.compression.parse import parse_spec
from bpscompress.compression.partition import Layout, Partition
from codec_cases import each_codec
from jobs import ROOT
from reference import STATEFUL, End, gradient

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
pytestmark = [
    pytest.mark.slow("arm"),
    pytest.mark.xdist_group("arm"),
    pytest.mark.timeout(600),
    pytest.mark.filterwarnings("ignore:.*training suffers"),
    pytest.mark.skipif(
        not all(map(shutil.which, (COMPILER, EMULATOR))),
        reason="this platform cannot build for Arm and emulate it",
    ),
]


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    flags = re.findall(r'"(\S+)"', re.search(r"FLAGS = (.*)", (ROOT / "setup.py").read_text())[1])
    build = partial(subprocess.run, cwd=folder, check=True)
    command = COMPILER, "-std=c++17", *flags, "-Wall", "-Werror", f"-I{ROOT}/csrc", "-c"
    with ThreadPoolExecutor(2) as pool:
        sources = *ROOT.glob("csrc/*.cc"), ROOT / "tests/arm/driver.cc"
        list(pool.map(build, ([*command, source] for source in sources)))
    build([COMPILER, "-static", *folder.glob("*.o"), "-o", "driver"])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([EMULATOR, folder / "driver"], **pipes) as process:
        yield process


@pytest.fixture(params=["neon", "portable"])
def on_arm(driver, request):
    """Calls a function, and all kernels that it makes are Arm's."""

    def kernel(kernels, codec, *args, native=_kernels.Kernel, **kwargs):
        if codec == "user":  # whose arithmetic is in Python
            return native(kernels, codec, *args, **kwargs)
        return RemoteKernel(driver, request.param == "neon", codec, *args, **kwargs)

    def make(function, *args, **kwargs):
        with mock.patch.object(_kernels, "Kernel", kernel):
            return function(*args, **kwargs)

    return make


def awkward(size, seed):
    """Magnitudes from denormal to huge, with zeros and ties."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(size) * 10.0 ** rng.choice([-42, -7, 0, 0, 0, 3], size)
    return np.where(rng.random(size) < 0.3, rng.choice([0.0, -0.0, 1.0, -1.0], size), x)


@each_codec
@pytest.mark.parametrize("size", [1, 33, 255, 70_001])
def test_rounds_follow_the_reference(on_arm, params, size):
    params = params | STATEFUL
    compressor = on_arm(bps.Compressor, size, partition_bytes=120_000, **params)
    reference = End(params, size, 30_000)
    for step, lr in enumerate([0, 0.1, 0.05, None]):
        g = gradient(size, step)
        assert_array_equal(compressor.decompress(compressor.compress(g, lr)), reference.send(g, lr))


@each_codec
@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float32", "float64"])
def test_an_arm_worker_sends_the_same_bytes_as_this_one(on_arm, params, dtype):
    make = partial(bps.Compressor, 5003, dtype, **params)
    here, there = make(), on_arm(make)
    for step, bad in enumerate([1, np.inf, np.nan, 0]):
        (x := awkward(5003, step).astype(dtype))[77] = bad
        payload = here.compress(x)
        assert there.compress(x) == payload
        assert there.decompress(payload).tobytes() == here.decompress(payload).tobytes()


@each_codec
@pytest.mark.parametrize(("workers", "size"), [(2, 140_013), (9, 3001)])
def test_an_arm_server_sends_the_same_bytes_as_this_one(on_arm, params, workers, size):
    spec = parse_spec("", params).applied_to(np.dtype("f4"), size)
    make = partial(Partition, Layout("w", spec, np.dtype("f4"), size, 10**6), 0, "portable")
    servers = make(None), on_arm(make, None)
    for step in range(2):
        payloads, results = (np.zeros((n, servers[0].payload_size), "u1") for n in (workers, 2))
        for rank, payload in enumerate(payloads):
            make(rank).encode(awkward(size, 10 * step + rank).astype("f4"), payload.data, None)
        for server, result in zip(servers, results, strict=True):
            server.reduce([each.data for each in payloads], result.data, None, workers)
        assert_array_equal(*results)


def test_every_float16_and_every_midpoint_rounds_as_in_numpy(on_arm):
    halves = np.arange(0x7800, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = np.concatenate([halves, -(halves[:-1] + halves[1:]) / 2])
    compressor = on_arm(bps.Compressor, x.size, fp16=True)
    assert isinstance(compressor._partitions[0].kernel, RemoteKernel)
    assert_array_equal(compressor.decompress(compressor.compress(x)), x.astype(np.float16))
