"""PyTorch's tensors on a GPU: the optimizer and DDP's hook."""

from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bpscompress as bps
import gpu
from ranks import Ranks, variables_for
from reference import gradient

pytestmark = gpu.needs_a_device


@gpu.needs_a_real_device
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


def as_two_hosts(size):
    """NCCL refuses two ranks on one GPU, unless it takes them for different hosts'."""
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
    return [each | loopback | {"NCCL_HOSTID": each["RANK"]} for each in variables_for(size)]


@pytest.fixture(scope="module")
def sharing():
    """Two ranks on one GPU."""
    if not pytest.importorskip("torch", reason="this platform lacks it").cuda.is_available():
        pytest.skip("this platform's PyTorch cannot use the GPU")
    with closing(Ranks(2, as_two_hosts)) as ranks:
        yield ranks


@gpu.needs_a_real_device
@pytest.mark.parametrize("way", ["optimizer", "hook"])
def test_training_equals_one_process_with_the_whole_batch(sharing, way):
    """The script itself uses NCCL, at every step."""

    def work():
        import torch

        import nets

        def trained(way, params, data, after=lambda: None):
            net = nets.mlp().cuda()
            both = nets.distributed(way, net, nets.sgd(net, momentum=0.9, nesterov=True), params)
            return nets.train(*both, 20, lambda step: [each.cuda() for each in data(step)], after)

        def reduce():
            torch.distributed.all_reduce(torch.ones(1000, device="cuda"))

        return trained(way, nets.LOSSLESS, nets.share, reduce), trained("alone", None, nets.batch)

    (first, expected), (second, _) = sharing.run(work)
    assert first.tobytes() == second.tobytes()
    np.testing.assert_allclose(first, expected, atol=1e-5, equal_nan=False)


@gpu.needs_a_real_device
@pytest.mark.parametrize("way", ["optimizer", "hook"])
def test_mixed_precision_learns_digits_and_an_overflow_skips_the_step_on_all(sharing, way):
    def work():
        import torch

        import nets

        net, scaler = nets.mlp().cuda(), torch.amp.GradScaler(init_scale=1024)
        model, optimizer = nets.distributed(way, net, nets.sgd(net, lr=0.3), nets.TOPK, scaler)
        for step in range(300):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = nets.loss_of(model, *(each.cuda() for each in nets.share(step)))
            scaler.scale(loss * (1e30 if (step, bps.rank()) == (5, 1) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return nets.weights(net).tobytes(), scaler.get_scale(), nets.accuracy(net.cpu())

    first, second = sharing.run(work)
    assert first == second
    assert first[1] == 512
    assert first[2] > 0.85
