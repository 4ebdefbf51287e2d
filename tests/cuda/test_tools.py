"""`doctor` and the benchmark with a device, and other libraries' arrays."""

import json
import platform
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bpscompress as bps
import gpu
from bpscompress.cli.main import main
from jobs import BPSCOMPRESS, ROOT
from reference import CODECS, STATEFUL, Exchange, gradient

pytestmark = gpu.needs_a_device


def test_doctor_says_that_cuda_is_on(jobs):
    assert "on for GPU 0" in jobs.call([BPSCOMPRESS, "doctor"]).stdout


class LikeCupy(gpu.Packed):
    def __iadd__(self, other):
        self.__init__(self.get() + other.get())
        return self

    def get(self, out=None):
        return super().get()


def test_the_benchmark_measures_each_codec_and_case(tmp_path, monkeypatch, capsys):
    if gpu.EMULATED:
        runtime = SimpleNamespace(runtime=SimpleNamespace(deviceSynchronize=lambda: None))
        monkeypatch.setitem(sys.modules, "torch", None)
        monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(asarray=LikeCupy, cuda=runtime))
        monkeypatch.setitem(sys.modules, "cupyx", SimpleNamespace(empty_pinned=np.empty))
    words = "bench kernels --device cuda --codec onebit --codec topk-1% --size 20000 999 --rounds 1"
    words += f" --input normal zeros --json {tmp_path}/r.json --plot {tmp_path}/r.svg"
    monkeypatch.setattr(sys, "argv", ["bpscompress", *words.split()])
    assert main() == 0
    rows = json.loads((tmp_path / "r.json").read_text())["rows"]
    assert len(rows) == 6
    for row in rows:
        assert row["encode"] > row["compress"] > 0
        assert row["decode"] > row["decompress"] > 0
    assert capsys.readouterr().out.count("topk-1%") == 3
    targets = [sys.executable, ROOT / "benchmarks/gpu_targets.py", tmp_path / "r.json"]
    verdicts = subprocess.run(targets, capture_output=True, text=True).stdout
    assert f"{rows[0]['encode']:.2f}" in verdicts.splitlines()[0]
    assert "the whole call" in (tmp_path / "r.svg").read_text()


@gpu.needs_a_real_device
@pytest.mark.parametrize("library", ["cupy", "torch"])
@pytest.mark.parametrize("codec", ["onebit", "topk"])
def test_a_frameworks_array_from_a_side_stream_that_is_held_up(alone, library, codec):
    module, device = pytest.importorskip(library, reason="this platform lacks it"), gpu.DEVICES - 1
    x, params = gradient(3_000_000, 0), CODECS[codec] | STATEFUL
    bps.declare("w", **params)
    reference = Exchange(params, 1, x.size, 1_024_000, "w")
    for _ in range(2):  # the first round's allocations take long enough to hide a race
        with module.cuda.Device(device) if library == "cupy" else module.cuda.device(device):
            if library == "cupy":
                source, array = module.asarray(x), module.zeros(x.size, "f4")
                inside = module.cuda.Stream(non_blocking=True)
                stream, download = inside.ptr, module.asnumpy
                module.cuda.runtime.deviceSynchronize()
            else:
                source, array = module.from_numpy(x).cuda(), module.zeros(x.size).cuda()
                inside = module.cuda.stream(own := module.cuda.Stream())
                stream, download = own.cuda_stream, lambda a: a.cpu().numpy()
                module.cuda.synchronize()
            with inside:
                gpu.hold_up(device, stream, 0.5)
                array += source
                handle = bps.push_pull_async(array, "w")
        assert_array_equal(download(handle.wait()), reference.push_pull([x]))


@gpu.needs_the_emulated_device
@pytest.mark.skipif(platform.machine() != "x86_64", reason="MXNet's wheel needs x86-64")
@pytest.mark.parametrize("engine", ["ThreadedEnginePerDevice", "NaiveEngine"])
def test_gluon_trains_to_the_same_bits_on_a_device(jobs, engine):
    """MXNet's second CPU context poses as the emulated GPU."""

    def work():
        import models as m  # imports mxnet
        from bpscompress.device import protocols
        from bpscompress.mxnet import DistributedTrainer, _engine

        def posing(array):
            return 1 if array.context == m.mx.cpu(1) else None

        _engine.gpu_of_ndarray = protocols.gpu_of_ndarray = posing
        results = []
        for context in (m.mx.cpu(0), m.mx.cpu(1)):
            net, before = m.mlp(bps.rank(), ctx=context), gpu.counts("launch")
            m.bps.broadcast_parameters(net.collect_params())
            net[1].weight.byteps_compressor_type = "ternary"
            options = {"learning_rate": 0.1, "momentum": 0.9}
            settings = m.ONEBIT | {"momentum": "nesterov"}
            trainer = DistributedTrainer(net.collect_params(), "sgd", options, 0, settings)
            with context:
                x = m.mx.nd.array(gradient(8 * 64, bps.rank()).reshape(8, 64))
                batch = x, m.mx.nd.arange(8)
                weights = m.train(net, trainer, 4, lambda _, batch=batch: batch)
            results += [weights, gpu.counts("launch") - before]
        payload = bps.Compressor(x.size, **m.TOPK).compress(x * 2)
        return *results, payload == bps.Compressor(x.size, **m.TOPK).compress(x.asnumpy() * 2)

    done = jobs.run(work, BYTEPS_MIN_COMPRESS_BYTES=0, MXNET_ENGINE_TYPE=engine)
    for on_host, no_launches, on_device, launches, same_payload in done:
        assert on_device.tobytes() == on_host.tobytes() == done[0][0].tobytes()
        assert launches > no_launches == 0
        assert same_payload
