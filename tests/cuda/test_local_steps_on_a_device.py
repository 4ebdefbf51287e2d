"""Local steps with their arrays on a GPU."""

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


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_worker_on_a_device_has_the_bits_of_one_on_the_host(jobs, recipe):
    """The updates are given, since a real GPU's optimizer rounds in its own way. Under emulation,
    tensors on the CPU pose as the GPU's."""
    if not (gpu.EMULATED or pytest.importorskip("torch").cuda.is_available()):
        pytest.skip("this platform's PyTorch cannot use the GPU")
    options = RECIPES[recipe]

    def work():
        import torch

        import bpscompress.torch as front
        from bpscompress.compression import cuda
        from bpscompress.device import driver
        from bpscompress.torch import _local_steps, _space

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

        expected, device = trained("cpu"), "cpu" if gpu.EMULATED else "cuda"
        if gpu.EMULATED:
            on_device, torch.cuda.device = _space.DeviceSpace(torch.device("cpu", 0)), driver.on
            _local_steps.space_for = lambda _, offload: _space.HOST if offload else on_device
            torch.Tensor.__dlpack_device__ = lambda _: (2, 0)
            torch.Tensor.__dlpack__ = lambda tensor, **_: torch.utils.dlpack.to_dlpack(tensor)
        _space.DeviceSpace.batch_size = 2500
        are_same = [trained(device) == expected, trained(device, bps.rank() == 0) == expected]
        return are_same, cuda.kernel_seconds(0) > 0

    assert jobs.run(work, BYTEPS_PARTITION_BYTES=4096) == [([True, True], True)] * 2
