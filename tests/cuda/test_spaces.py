"""The algorithms that keep arrays of their own, with those on a GPU."""

import numpy as np
import pytest

import bpscompress as bps
import gpu
from reference import gradient

pytestmark = gpu.needs_a_device

RECIPES = {
    "default": {},
    "in fragments": {"every": 2, "fragments": 2, "compression_params": "chunked k=5% bits=2"},
    "with a residual": {"compression_params": "topk k=5%", "residual_decay": 0.9, "delay": 0},
    "mixed": {"compression_params": "none", "mix": 0.5, "outer_lr": 0.7, "outer_momentum": 0.9},
}


@pytest.fixture(autouse=True)
def _pytorch_has_the_device():
    if not (gpu.EMULATED or pytest.importorskip("torch").cuda.is_available()):
        pytest.skip("this platform's PyTorch cannot use the GPU")


def the_device():
    """Under emulation, tensors on the CPU pose as the GPU's from now on."""
    import torch

    from bpscompress.device import driver
    from bpscompress.torch import _local_steps, _space, _tensors

    _space.DeviceSpace.batch_size = 2500
    if not gpu.EMULATED:
        return "cuda"
    on_device, torch.cuda.device = _space.DeviceSpace(torch.device("cpu", 0)), driver.on
    _local_steps.space_for = lambda _, offload: _space.HOST if offload else on_device
    _tensors.TorchTensor.space = on_device
    torch.Tensor.__dlpack_device__ = lambda _: (2, 0)
    torch.Tensor.__dlpack__ = lambda tensor, **_: torch.utils.dlpack.to_dlpack(tensor)
    return "cpu"


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_worker_on_a_device_has_the_bits_of_one_on_the_host(jobs, recipe):
    """The updates are given, since a real GPU's optimizer rounds in its own way."""
    options = RECIPES[recipe]

    def work():
        import torch

        import bpscompress.torch as front
        from bpscompress.compression import cuda

        class Given(torch.optim.Optimizer):
            def step(self, number):
                for param in self.param_groups[0]["params"]:
                    update = torch.from_numpy(gradient(param.numel(), bps.rank(), number))
                    if (number, bps.rank()) == (3, 1):
                        update[0] = torch.inf
                    param.detach().add_(update.view(param.shape).to(param))

        def trained(device, offload=None):
            torch.manual_seed(0)
            layers = torch.nn.Conv2d(9, 30, 3), torch.nn.Linear(70, 50), torch.nn.Linear(50, 9)
            net = torch.nn.Sequential(layers[0], layers[1].bfloat16(), layers[2].half())
            net.to(device, memory_format=torch.channels_last)
            optimizer, found = Given(net.parameters(), {"lr": 1}), []
            with front.LocalSteps(net, optimizer, **options, offload=offload) as sync:
                for number in range(8):
                    optimizer.step(number)
                    if number == 4:
                        sync.load_state_dict(sync.state_dict())
                    found += [param.tolist() for param in net.parameters()]
            return found + [param.tolist() for param in net.parameters()]

        expected, device = trained("cpu"), the_device()
        are_same = [trained(device) == expected, trained(device, bps.rank() == 0) == expected]
        return are_same, cuda.kernel_seconds(0) > 0

    assert jobs.run(work, BYTEPS_PARTITION_BYTES=4096) == [([True, True], True)] * 2


@pytest.mark.parametrize("params", ["onebit", "powersgd rank=2"])
def test_adam_trains_on_a_device_as_on_the_host_and_resumes(jobs, params):
    def work():
        import copy

        import torch

        import nets

        def trained(device):
            net = nets.mlp().to(device)
            adam = torch.optim.Adam(net.parameters(), 0.01, eps=1e-3)
            optimizer = nets.wrapped(net, adam, compression_params=params)
            for steps in range(3), range(3, 5):
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
                nets.train(net, optimizer, steps, lambda i: [x.to(device) for x in nets.share(i)])
            return nets.weights(net)

        return trained("cpu"), trained(the_device())

    (expected, first), (_, second) = jobs.run(work, BYTEPS_MIN_COMPRESS_BYTES=0)
    np.testing.assert_array_equal(first, second)
    assert np.median(abs(first - expected)) < 1e-5  # rounding may flip a few signs
