"""Horovod's names in PyTorch, against one process that has all workers' tensors."""

import copy

import pytest
import torch
from torch.testing import assert_close

import bpscompress.torch as hvd

pytestmark = pytest.mark.xdist_group("torch")


def own(rank, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank), dtype=torch.float64)


def test_every_form_of_a_call_gives_what_the_plain_one_does(two):
    def work():
        rank, wait = hvd.rank(), hvd.synchronize
        x, y, both = own(rank, 3, 2), own(rank, 5).int(), [own(each, 3, 2) for each in (0, 1)]
        total, most = both[0] + both[1], torch.maximum(*both)
        assert_close(hvd.allreduce(x, None, None, hvd.Compression.none, hvd.Max), most)
        assert_close(wait(hvd.allreduce_async(x, None, "a", hvd.Sum, 2, 3)), 6 * total)
        assert_close(hvd.allreduce_(x.bfloat16(), None, None, hvd.Max), most.bfloat16())
        assert hvd.allreduce(torch.tensor(7), op=hvd.Sum, prescale_factor=0.5) == 6
        sums = [total, hvd.allreduce(y, op=hvd.Sum)]
        assert_close(wait(hvd.grouped_allreduce_async([x, y], op=hvd.Sum)), sums)
        for call in (hvd.grouped_allreduce_, lambda *a: wait(hvd.grouped_allreduce_async_(*a))):
            call(copies := [x.clone(), y.clone()], False)
            assert_close(copies, sums)
        joined = torch.cat([both[0][:1], both[1][:2]])
        assert_close(wait(hvd.allgather_async(x[: 1 + rank])), joined)
        assert_close(hvd.grouped_allgather([x[: 1 + rank], y])[0], joined)
        assert_close(wait(hvd.grouped_allgather_async([y, x[: 1 + rank]], "g"))[1], joined)
        assert_close(wait(hvd.broadcast_async(x, 1)), both[1])
        assert_close(wait(hvd.broadcast_async_(copy := x.clone(), 1)), copy)
        assert_close(copy, both[1])
        rows = total[2:] if rank else total[:2]
        assert_close(wait(hvd.reducescatter_async(x)), rows / 2)
        assert_close(hvd.grouped_reducescatter([x, y], op=hvd.Sum)[0], rows)
        assert_close(wait(hvd.grouped_reducescatter_async([x], None, hvd.Sum))[0], rows)
        received, counts = wait(hvd.alltoall_async(x[:2].bfloat16()))
        assert_close(received, torch.stack([each[rank] for each in both]).bfloat16())
        assert_close(counts, torch.ones(2, dtype=torch.int32))
        sparse = [each.relu().to_sparse(1) for each in both]
        mean = hvd.sparse_allreduce_async(sparse[rank], "s", hvd.Average)()
        assert_close(mean.to_dense(), (sparse[0] + sparse[1]).to_dense() / 2)
        with pytest.raises(RuntimeError, match="disagree"):
            hvd.allreduce(torch.ones(2 + rank))
        return hvd.gloo_enabled(), hvd.is_homogeneous(), hvd.mpi_enabled(), hvd.join() in (0, 1)

    assert two.run(work) == [(True, True, False, True)] * 2
    assert two.run(hvd.is_homogeneous, 3, hosts=[2, 1]) == [False] * 3


def test_gradients_are_those_of_the_sum_of_all_workers_losses(two):
    """Horovod's allgather and reducescatter differ from that by a factor."""
    splits = [[1, 3], [4, 0]]
    cases = [
        (lambda x, r: hvd.allreduce(x, op=hvd.Min), lambda xs, r: torch.minimum(*xs), 1),
        (
            lambda x, r: hvd.allreduce(x, op=hvd.Product, prescale_factor=2),
            lambda xs, r: 4 * xs[0] * xs[1],
            1,
        ),
        (
            lambda x, r: hvd.alltoall(x, torch.tensor(splits[r]))[0],
            lambda xs, r: torch.cat([x.split(s)[r] for x, s in zip(xs, splits, strict=True)]),
            1,
        ),
        (lambda x, r: hvd.grouped_allgather([x])[0], lambda xs, r: torch.cat(xs), 1 / 2),
        (lambda x, r: hvd.reducescatter(x, op=hvd.Sum), lambda xs, r: sum(xs).chunk(2)[r], 2),
        (lambda x, r: hvd.reducescatter(x), lambda xs, r: sum(xs).chunk(2)[r] / 2, 2),
    ]

    def work():
        rank = hvd.rank()
        for call, plain, factor in cases:
            xs, x = [own(each, 4, 3).requires_grad_() for each in (0, 1)], own(rank, 4, 3)
            sum((plain(xs, each) ** (2 + each)).sum() for each in (0, 1)).backward()
            assert_close(result := call(x.requires_grad_(), rank), plain(xs, rank))
            (result ** (2 + rank)).sum().backward()
            assert_close(x.grad, factor * xs[rank].grad)

    two.run(work)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_sync_batch_norm_is_batch_norm_on_the_whole_batch(two, momentum):
    def work():
        ours = hvd.SyncBatchNorm(3, momentum=momentum).double()
        plain = torch.nn.BatchNorm2d(3, momentum=momentum).double()
        for step, first in enumerate((2, 0, 5)):
            whole = (1000 + own(step, 5, 3, 2, 2)).requires_grad_()
            mine, weights = slice(first, None) if hvd.rank() else slice(first), own(9, 5, 3, 2, 2)
            x = whole.detach()[mine].requires_grad_()
            assert_close(result := ours(x), (expected := plain(whole))[mine])
            (result.square() * weights[mine]).sum().backward()
            (expected.square() * weights).sum().backward()
            assert_close(x.grad, whole.grad[mine], rtol=1e-6, atol=1e-6)
        for a, b in zip(ours.parameters(), plain.parameters(), strict=True):
            assert_close(hvd.allreduce(a.grad, op=hvd.Sum), b.grad)
        assert_close(ours.state_dict(), plain.state_dict())
        assert_close(ours.eval()(whole), plain.eval()(whole))

    two.run(work)


@pytest.mark.parametrize("params", [None, "topk k=100%"])
def test_after_uneven_batches_the_last_to_join_has_the_weights_of_all_of_them(two, params):
    def work():
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh())
        plain, batches = copy.deepcopy(net), own(0, 2, 4, 5, 4).float()
        sgd = torch.optim.SGD(plain.parameters(), 0.1)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        optimizer = hvd.DistributedOptimizer(optimizer, compression_params=params)
        for _ in range(2):
            for step in range(4):
                sgd.zero_grad()
                (plain(batches[step > 0 :, step]).sum() / 2).backward()
                sgd.step()
            for x in batches[hvd.rank()][: 1 + 3 * hvd.rank()]:
                optimizer.zero_grad()
                net(x).sum().backward()
                optimizer.step()
            hvd.broadcast_parameters(net.state_dict(), hvd.join())
            assert_close(net.state_dict(), plain.state_dict())

    two.run(work)


def test_an_optimizer_averages_over_its_process_set_and_an_outsider_trains_alone(two):
    def work():
        ends, rank = hvd.add_process_set([0, 2]), hvd.rank()
        weight = torch.zeros(3, requires_grad=True)
        arguments = None, hvd.Compression.none, 1, hvd.Average, 1.0, 0, None, False, ends
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1.0), *arguments)
        (weight * 10**rank).sum().backward()
        optimizer.step()
        if ends.included():
            assert hvd.broadcast(torch.tensor(rank), 2, process_set=ends) == 2
            assert hvd.alltoall(torch.arange(2), process_set=ends).tolist() == [rank // 2] * 2
        return weight[0].item()

    assert two.run(work, 3) == [-50.5, -10, -50.5]


def test_bytepss_ddp_takes_its_compression_by_name_and_by_position(two):
    def work():
        wrap, half = hvd.parallel.DistributedDataParallel, hvd.Compression.fp16
        first = wrap(torch.nn.Linear(4, 4), device_ids=[hvd.rank()], compression=half)
        second = wrap(torch.nn.Linear(4, 4), [0], False, half)
        for each in (first, second):
            each(torch.ones(4)).sum().backward()
        codecs = [x.compression for name, x in hvd.stats().tensors.items() if "weight" in name]
        return first.broadcast_buffers, second.broadcast_buffers, codecs

    assert two.run(work) == [(True, False, ["values=float16"] * 2)] * 2
