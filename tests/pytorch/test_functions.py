"""BytePS's and Horovod's functions, and the refusals of DDP's hook."""

import copy

import pytest
import torch
from torch.testing import assert_close

import bpscompress.torch as bps
import nets as n

TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.int8]

pytestmark = pytest.mark.xdist_group("torch")


def test_reductions_change_their_argument_only_where_their_name_says_so(two):
    def work():
        copying = bps.allreduce, bps.allreduce_async, bps.push_pull, bps.push_pull_async
        in_place = bps.allreduce_, bps.allreduce_async_, bps.push_pull_inplace, bps.byteps_push_pull
        for dtype in TYPES:
            base = torch.arange(6).reshape(2, 3).T.to(dtype)
            for function in (*copying, *in_place):
                for average, compression in ((True, None), (False, bps.Compression.fp16)):
                    given = base * (1 + 2 * bps.rank())
                    result = function(given, average, compression=compression)
                    if not isinstance(result, torch.Tensor):
                        handle, result = result, bps.synchronize(result)
                        assert bps.poll(handle)
                    assert_close(result, base * (2 if average else 4))
                    assert (result is given) == (function in in_place)
                    assert function in in_place or given.equal(base * (1 + 2 * bps.rank()))
        options = {"op": bps.Sum, "prescale_factor": 0.5, "postscale_factor": 10}
        grouped = bps.grouped_allreduce([torch.ones(2), torch.tensor(3.0)], **options)
        return [each.tolist() for each in grouped], len(bps.stats().tensors)

    assert two.run(work) == [([[10, 10], 30], 64)] * 2


def test_broadcast_and_allgather_take_any_type(two):
    def work():
        for dtype in (*TYPES, torch.bool):
            own = torch.full((1 + bps.rank(), 2), bps.rank()).to(dtype)
            assert_close(bps.allgather(own), torch.tensor([[0, 0], [1, 1], [1, 1]]).to(dtype))
            assert_close(bps.broadcast(own[0], 1), torch.ones(2, dtype=dtype))
            assert own[0, 0] == bps.rank()
            assert_close(bps.broadcast_(own[0], root_rank=0), torch.zeros(2, dtype=dtype))
            assert own[0, 0] == 0
        return bps.broadcast_object(torch.tensor(bps.rank()), 1).item()

    assert two.run(work) == [1, 1]


def test_gradients_flow_through_the_collectives(two):
    def work():
        gradients = []
        for function, length in [
            (bps.allreduce, 2),
            (lambda x: bps.grouped_allreduce([x], op=bps.Sum)[0], 2),
            (lambda x: bps.broadcast(x, 1), 2),
            (lambda x: bps.allgather(x) * torch.arange(3), 1 + bps.rank()),
        ]:
            x = torch.ones(length, requires_grad=True)
            (function(x).sum() * (1 + 2 * bps.rank())).backward()
            gradients.append(x.grad.tolist())
        return gradients

    assert two.run(work) == [[[2, 2], [4, 4], [0, 0], [0]], [[2, 2], [4, 4], [2, 2], [2, 4]]]


def test_a_declared_name_is_compressed(alone):
    bps.declare("w", compressor="topk", k=1, ef="vanilla")
    bps.declare("w")
    assert bps.push_pull(torch.tensor([1.0, -3, 2]), name="w").tolist() == [0, -3, 0]


def test_parameters_and_buffers_are_broadcast_from_any_form(two):
    def work():
        results = []
        for form in (lambda m: m.state_dict(), lambda m: m.named_parameters()):
            net = n.mlp(bps.rank()).append(torch.nn.BatchNorm1d(10))
            net[3].num_batches_tracked += bps.rank()
            bps.broadcast_parameters(form(net), root_rank=1)
            results.append((n.weights(net)[:1786].tobytes(), int(net[3].num_batches_tracked)))
        return results

    root = n.weights(n.mlp(1))[:1786].tobytes()
    assert two.run(work) == [[(root, 1), (root, 0)], [(root, 1), (root, 1)]]


@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize(("kind", "steps"), [("SGD", 0), ("Adam", 0), ("Adam", 2), ("LBFGS", 0)])
def test_optimizer_state_reaches_workers_that_have_none_with_no_step(two, kind, steps, wraps):
    def work():
        net = n.mlp()
        optimizer = getattr(torch.optim, kind)(net.parameters(), lr=0.1 * (1 + bps.rank()))
        before = n.train(net, optimizer, steps * (bps.rank() == 0), n.batch)
        optimizer = bps.DistributedOptimizer(optimizer) if wraps else optimizer
        bps.broadcast_optimizer_state(optimizer, root_rank=0)
        assert (n.weights(net) == before).all()
        return optimizer.state_dict()

    root, other = two.run(work)
    assert other["param_groups"] == root["param_groups"]
    assert other["param_groups"][0]["lr"] == 0.1
    assert_close(other["state"], root["state"], rtol=0, atol=0)
    assert len(other["state"]) == 2 * steps


def test_the_hook_refuses_what_it_cannot_serve(two):
    def work():
        net = n.mlp()
        model = torch.nn.parallel.DistributedDataParallel(net)
        for arguments, text in [
            ((net,), "needs the DistributedDataParallel model"),
            ((model, n.LOSSLESS), "pass the optimizer"),
            ((model, n.LOSSLESS, torch.optim.Adam(net.parameters())), "the optimizer is Adam"),
            ((model, None, bps.DistributedOptimizer(n.sgd(n.mlp()))), "unwrapped"),
        ]:
            with pytest.raises(bps.ConfigError, match=text):
                bps.HookState(*arguments)
        wrapper = n.wrapped(other := n.mlp())
        with pytest.raises(bps.ConfigError, match="DistributedOptimizer already"):
            bps.HookState(torch.nn.parallel.DistributedDataParallel(other))
        del wrapper  # one that was dropped does not count
        bps.HookState(torch.compile(torch.nn.parallel.DistributedDataParallel(other)))
        model.register_comm_hook(copy.deepcopy(bps.HookState(model)), bps.compression_hook)
        with pytest.raises(bps.ConfigError, match="holds no state"):
            n.train(model, n.sgd(net), 1)

    two.run(work)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: bps.allreduce([1.0]), "expected a tensor, not list"),
        (lambda: bps.allreduce(torch.ones(2), True, op=bps.Sum), "not both"),
        (lambda: bps.allreduce(torch.ones(2), op=bps.Adasum), "Adasum is not offered"),
        (
            lambda: bps.allreduce(torch.ones(2).int(), op=bps.Min, prescale_factor=2),
            "cannot be scaled",
        ),
        (lambda: bps.allreduce(torch.ones(2).bool()), "bool is not supported"),
        (lambda: bps.allreduce_(torch.ones(1).expand(3)), "share memory"),
        (lambda: bps.allreduce_(torch.ones(2).to_sparse()), "to_dense"),
        (lambda: bps.broadcast(torch.ones(2), 1), "root_rank is 1"),
        (lambda: bps.broadcast_parameters(n.mlp()), "model.state_dict"),
        (lambda: bps.synchronize(3), "asynchronous call"),
        (lambda: bps.CrossBarrier, "not offered by bpscompress.torch"),
    ],
)
def test_wrong_calls_are_refused(alone, call, text):
    with pytest.raises(bps.ConfigError, match=text):
        call()


def test_the_hook_with_momentum_in_front_refuses_to_accumulate_onto_a_result(two):
    def work():
        model, optimizer = n.distributed(
            "hook", net := n.mlp(), n.sgd(net, momentum=0.9), n.LOSSLESS
        )
        for _ in range(2):  # as when a scaler skips a step
            optimizer.zero_grad(set_to_none=False)
            n.loss_of(model, *n.share(0)).backward()
        with pytest.raises(bps.ConfigError, match=r"no_sync\(\)"):
            n.loss_of(model, *n.share(1)).backward()
        return bps.stats().tensors["0/2.bias"].raw_bytes

    assert two.run(work) == [2 * 40] * 2
