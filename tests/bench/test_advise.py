"""`advise`. How close it comes to real times is for benchmarks/advice.py to say."""

import functools
import json

import numpy as np
import pytest

import bpscompress as bps
from bpscompress.bench import advise, speeds
from bpscompress.bench.choice import Advisor, Needs
from bpscompress.bench.local_prediction import CHANGES, LocalPredictor, batches_to_accumulate
from bpscompress.bench.prediction import Cuts, Setup, Traffic, predict
from bpscompress.bench.presets import PRESETS, as_params
from bpscompress.bench.shapes import read_model
from bpscompress.bench.speeds import KernelSpeeds, Overhead, Transport
from bpscompress.cli.main import main
from bpscompress.compression.parse import parse_spec
from commands import model, refusal, results, slow
from reference import gradient

pytestmark = pytest.mark.xdist_group("advise")
RESNET, USUAL = read_model("resnet50"), Cuts(4_096_000, 65536)
FREE = KernelSpeeds(0, 0, 0, 1), Transport(Overhead(0, 0, 0), Overhead(0, 0, 0), 0, 2, 2)
ONE_PASS = 102_228_128 * 8 / (1e9 * 1448 / 1514)  # ResNet-50 through a gigabit link
MEASURED_ONCE = functools.cache(advise.measure_transport)
MODEL = {"hidden": [2000, 1000], "output": [1000, 1000], "bias": [1000]}


def spec_of(preset):
    return parse_spec("", PRESETS[preset])


@pytest.fixture
def advice(jobs, monkeypatch, capsys):
    """In this process, so that one real measurement of the transport serves several tests."""
    monkeypatch.setattr(advise, "measure_transport", MEASURED_ONCE)
    monkeypatch.setattr(speeds, "_STEPS", 5)
    monkeypatch.chdir(jobs.cwd)

    def run(words, shapes=MODEL):
        source = [] if "--model" in words else ["--model", model(jobs, shapes)]
        assert main(["advise", "-n", "2", "--no-secret", *source, *words.split(), "--json"]) == 0
        output, jobs.shown = capsys.readouterr()
        return json.loads(output)

    return run


@pytest.mark.parametrize(
    "preset", [p if p in ("none", "topk-1%") else pytest.param(p, marks=slow) for p in PRESETS]
)
def test_the_predicted_bytes_are_those_that_a_job_sends(preset):
    tensors = dict(list(RESNET.items())[-20:]) | {"none": (np.dtype("f2"), (0, 3))}
    bps.init()
    try:
        for _ in range(2):  # the first round also defines the names
            before = bps.stats().sent_bytes
            for name, (dtype, shape) in tensors.items():
                bps.declare(name, **as_params(PRESETS[preset]))
                bps.push_pull(np.ones(shape, dtype), name)
        assert Traffic(tensors, spec_of(preset), USUAL).sent == bps.stats().sent_bytes - before
    finally:
        bps.shutdown()


@pytest.mark.parametrize(
    ("workers", "servers", "colocated", "passes"),
    [(2, 1, False, 2), (8, 2, False, 4), (2, 4, False, 1), (2, 2, True, 1), (4, 4, True, 1.5)],
)
def test_with_free_processors_the_busiest_link_decides(workers, servers, colocated, passes):
    traffic = Traffic(RESNET, spec_of("none"), USUAL)
    predicted = predict(traffic, Setup(1e9, workers, servers, colocated), *FREE, 0)
    assert passes <= predicted.exchange / ONE_PASS < 1.05 * passes


def test_a_step_hides_the_exchange_behind_its_backward_pass_alone():
    traffic, setup = Traffic(RESNET, spec_of("none"), USUAL), Setup(1e9, 2, 1)
    short, long = (predict(traffic, setup, *FREE, compute) for compute in (0.3, 30))
    assert short.step == pytest.approx(0.1 + short.exchange)
    assert 30 < long.step < 30.02


def test_more_workers_need_more_servers_and_finer_partitions():
    advisor, spec = Advisor(RESNET, USUAL, 0.2, FREE[1]), spec_of("onebit")
    advisor.kernels[spec] = FREE[0]
    chosen = [advisor.fewest_servers(spec, Setup(1e9, workers, 1)) for workers in (2, 64, 1024)]
    servers = [setup.servers for setup, _ in chosen]
    assert 1 == servers[0] < servers[1] < servers[2] <= 1024
    assert chosen[0][1] == USUAL > chosen[2][1]


@slow
def test_the_command_times_an_encrypted_job_and_every_preset(jobs):
    words = ["--link=10mbit", "--compute=10ms", "--optimizer=SGD", "--model", model(jobs, MODEL)]
    found = results(jobs, "advise", "-n", "2", *words)
    assert [row["codec"] for row in found["predictions"]] == list(PRESETS)
    assert found["recommended"] == "topk-1%"


def test_on_a_slow_link_sgd_gets_a_harsh_codec_in_settings_that_can_be_pasted(jobs, advice, alone):
    words = "--link=10mbit --compute=10ms --optimizer=SGD --codec=int4 --codec=topk-1%"
    found = advice(f"{words} --framework numpy")
    assert (found["recommended"], found["local_steps"]) == ("topk-1%", [])
    assert found["compression_params"]["momentum"] == "nesterov"
    assert all(f"    {line}\n" in jobs.shown for line in found["lines"])
    exec("\n".join(found["lines"]), {"name": "w", "gradient": gradient(1000, 0)})
    assert bps.stats().tensors["w"].compression == "topk k=1% ef=vanilla momentum=nesterov mu=0.9"


def test_without_local_steps_adam_gets_quantize_and_no_momentum(jobs, advice):
    found = advice("--link 10mbit --compute 10ms --optimizer adam --codec onebit --framework numpy")
    assert found["predictions"][1]["objection"] == "only for SGD"
    assert found["compression_params"] == {"compressor": "quantize", "bits": 4, "ef": "vanilla"}


@pytest.mark.parametrize(
    ("compute", "every"),
    [
        ("200ms", "auto"),
        pytest.param("1.5s", 1, marks=slow),
        pytest.param("100s", None, marks=slow),
    ],
)
def test_adam_gets_the_gentlest_way_that_keeps_up(jobs, advice, compute, every):
    found = advice(f"--link 2mbit --compute {compute} --optimizer adamw --codec int4")
    assert found["every"] == every
    if every:
        assert f"bps.LocalSteps(model, optimizer, every={json.dumps(every)})" in jobs.shown
        assert "fewer steps, which costs much loss" in jobs.shown
    else:
        assert found["compression_params"]["bits"] == 4
    if every == "auto":
        assert f"a round every {found['local_steps'][-1]['batches']} steps" in jobs.shown


@pytest.mark.parametrize("codec", ["onebit", "topk", "topk k=0.1%", "randomk", "chunked"])
@pytest.mark.parametrize("optimizer", ["adam", "adamw", "other"])
def test_adam_is_pointed_from_harsh_codecs_to_local_steps(codec, optimizer):
    assert Needs(optimizer, []).objection(parse_spec("", codec)) == "use local steps"


def local_predictor(tensors, compute):
    return LocalPredictor(tensors, USUAL, FREE[0], 0, FREE[1], compute)


def test_local_steps_send_the_whole_model_as_one_array():
    tensors = {str(number): (np.dtype("f2"), (1000,)) for number in range(1500)}
    compressor = bps.Compressor(1_500_000, **as_params(str(CHANGES).replace("server", "vanilla")))
    payload = compressor.compress(gradient(1_500_000, 0))
    (rounds,) = local_predictor(tensors, 1).choices(Setup(1e9, 2, 1))
    assert 0 < rounds.sent - len(payload) < 200


def test_auto_hides_a_round_trip_behind_a_round_and_a_fixed_every_behind_one_step():
    choices = local_predictor(RESNET, 0.01).choices(Setup(None, 2, 1, round_trip=0.104))
    each_step, fixed, auto = choices
    assert each_step.step == pytest.approx(0.104)
    # Eight fragments each wait for 94 ms, and that must be under a tenth of a round.
    assert (fixed.every, auto.every, auto.steps) == (677, "auto", 10)


def test_accumulation_takes_the_fewest_batches_that_wait_under_a_tenth():
    alone = predict(Traffic(RESNET, spec_of("none"), USUAL), Setup(1e9, 2, 1), *FREE, 0.1)
    batches, wait = batches_to_accumulate(alone, 0.1), alone.step - 0.1
    assert wait / (wait + 0.1 * batches) <= 0.1 < wait / (wait + 0.1 * (batches - 1))


@pytest.mark.parametrize(
    ("words", "shapes"),
    [("--link 100gbit --compute 60s", MODEL), ("--link 1mbit --compute 0", {"bias": [10]})],
)
def test_it_says_when_not_to_compress(jobs, advice, words, shapes):
    found = advice(f"{words} --optimizer sgd --codec onebit --codec quantize-4", shapes)
    assert (found["recommended"], found["compression_params"]) == ("none", None)
    assert "do not compress" in jobs.shown


def test_each_worker_count_gets_its_own_advice_and_none_gets_servers_too(jobs, advice):
    words = "-n 512 --model resnet50 --link 1gbit --compute 200ms --optimizer sgd --codec onebit"
    few, many = advice(words)["scaling"]
    assert (few["workers"], many["workers"], many["codec"]) == (2, 512, "onebit")
    assert (few["uncompressed_servers"], many["uncompressed_servers"]) == (2, 512)
    assert "nobody to exchange with" in refusal(jobs, "advise", *words.split(), "-n", "1")


def test_rows_that_no_batch_touched_rule_out_onebit(jobs, advice):
    table = np.zeros((5000, 64), "f4")
    table[::50] = 1
    np.savez(jobs.cwd / "g.npz", table=table, dense=gradient(64_000, 0).reshape(1000, 64))
    words = "--link 10mbit --compute 1s --optimizer sgd --codec onebit --codec topk-1%"
    found = advice(f"--model g.npz {words}")
    assert (found["embeddings"], found["recommended"]) == (["table"], "topk-1%")
    assert "One bit cannot say zero" in jobs.shown
