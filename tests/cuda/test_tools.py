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
needs_a_real_device = pytest.mark.skipif(gpu.EMULATED, reason="there is no real GPU")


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


@needs_a_real_device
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


@needs_a_real_device
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_pytorch_trains_to_the_same_gradients_on_a_gpu_that_is_not_current(alone, dtype):
    torch = pytest.importorskip("torch", reason="this platform lacks it")
    from bpscompress.torch import DistributedOptimizer

    results = []
    for device in ("cpu", f"cuda:{gpu.DEVICES - 1}"):
        given = torch.from_numpy(gradient(4096, 0)).view(8, 8, 8, 8)
        given = given.to(device, getattr(torch, dtype), memory_format=torch.channels_last)
        param = torch.nn.Parameter(torch.zeros_like(given))
        optimizer = DistributedOptimizer(
            torch.optim.SGD([param], 1), compression_params="topk k=5% ef=vanilla"
        )
        for _ in range(3):
            optimizer.step()
            optimizer.zero_grad()
            (param * given).sum().backward()
        results.append(param.grad.float().cpu().numpy())
    assert_array_equal(*results)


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


def test_pytorch_trains_to_the_same_bits_on_a_device(jobs):
    """Under emulation, tensors on the CPU pose as the GPU's. The gradients are given, since those
    that a real GPU computes differ from the CPU's."""
    if not (gpu.EMULATED or pytest.importorskip("torch").cuda.is_available()):
        pytest.skip("this platform's PyTorch cannot use the GPU")

    def work():
        import torch

        import bpscompress.torch as front
        from bpscompress.device import driver
        from bpscompress.torch import _tensors

        def results(device):
            weight = torch.nn.Parameter(torch.zeros(2, 3, 10, 10, device=device))
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
            optimizer = front.DistributedOptimizer(
                torch.optim.SGD([weight], 0.5), compression_params="topk k=5% ef=vanilla"
            )
            found = []
            for step in range(3):
                given = torch.from_numpy(gradient(600, bps.rank(), step)).to(device)
                optimizer.zero_grad()
                (weight * given.view(weight.shape)).sum().backward()
                optimizer.step()
                found.append(weight.grad.cpu().numpy().tobytes())
            return found

        on_host = results("cpu")
        if not gpu.EMULATED:
            return on_host, results("cuda"), True
        _tensors.on_gpu, torch.cuda.device = lambda _: True, driver.on
        torch.Tensor.__dlpack_device__ = lambda _: (2, 1)
        torch.Tensor.__dlpack__ = lambda tensor, **_: torch.utils.dlpack.to_dlpack(tensor)
        return on_host, results("cpu"), gpu.counts("launch").all()

    for on_host, on_device, launched in jobs.run(work, BYTEPS_MIN_COMPRESS_BYTES=0):
        assert on_device == on_host
        assert launched
