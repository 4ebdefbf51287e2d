"""The adapters, with the real frameworks. scenarios.py has what the workers do."""

import functools
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jobs import Jobs, slow
from launching import Launched, command_for

FRAMEWORKS = ["transformers", "accelerate", "lightning"]
QUICK = ["local_steps", "no_codec", "defaults", "resume_local", "resume_gradients", "traffic"]
RESUMES = ["resume_updates", "resume_momentum", "resume_bf16"]
RESUMES += [f"resume_{what}_{way}" for what in ("fp16", "lora") for way in ("local", "gradients")]
OWN = {
    "transformers": ["best_model", "own_disks", "twice", "interrupted"],
    "accelerate": ["by_mode"],
    "lightning": ["manual", "callbacks", "sigterm"],
}
MORE = [*RESUMES, "resume_without_us", "resume_otherwise", "stopping", "all_raise"]
WITHOUT_SERVERS = ["resume_local", "resume_gradients", "local_steps", "stopping", "all_raise"]

each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)
each_launcher = pytest.mark.parametrize("launcher", ["servers", slow("frameworks", "torchrun")])
is_slow = pytest.mark.slow("frameworks")


@pytest.fixture(scope="module")
def job_with(tmp_path_factory):
    """The job that has run a scenario, among others."""

    @functools.cache
    def launch(framework, launcher, scenarios):
        jobs = Jobs(tmp_path_factory.mktemp(framework))
        return Launched(jobs, framework, launcher, scenarios)

    def find(framework, scenario, launcher="servers"):
        more = [*MORE, *OWN[framework], "refusals", "one_raises"]
        sets = [QUICK, more] if launcher == "servers" else [[*WITHOUT_SERVERS, "one_raises"]]
        return launch(framework, launcher, next(tuple(each) for each in sets if scenario in each))

    return find


@pytest.fixture
def results(job_with):
    return lambda framework, name, *launcher: job_with(framework, name, *launcher)[name]


def assert_all_equal(first, *others):
    for other in others:
        assert_array_equal(other, first)


def assert_resumed(ranks):
    assert_all_equal(*(each.weights for both in ranks for each in both))
    for whole, resumed in ranks:
        assert len(resumed.batches) == len(whole.batches) // 2


@each_framework
@each_launcher
def test_local_steps_train_evaluate_and_save_as_a_loop_of_ones_own_does(
    results, framework, launcher
):
    (first, agreed, last), (second, *_) = results(framework, "local_steps", launcher)

    assert not np.array_equal(first.batches, second.batches)
    assert_all_equal(first.weights, second.weights)
    assert_allclose(first.weights, last, atol=1e-5)
    assert_all_equal(first.saved, first.evaluated[0], second.evaluated[0])
    assert_allclose(first.saved, agreed, atol=1e-5)


@each_framework
def test_without_a_codec_the_weights_are_those_of_plain_ddp(results, framework):
    """The workers start with different weights, which DDP is not asked to broadcast."""
    (ours, plain), (other, _) = results(framework, "no_codec")

    assert_all_equal(ours.weights, other.weights)
    assert_allclose(ours.weights, plain.weights, atol=1e-6)


@each_framework
def test_the_choice_suits_the_optimizer_and_the_logs_tell_what_it_saves(job_with, framework):
    job = job_with(framework, "defaults")
    adam, sgd = job["defaults"][0]

    assert job.output.count("for AdamW, the adapter has chosen local steps") == 1
    assert job.output.count("for SGD, the adapter has chosen compression_params='int4'") == 1
    for run, (least, most) in (adam, (40, 120)), (sgd, (5, 8)):
        early, late = [each for each in run.logs if "loss" in each]
        dense = late["bpscompress/sent_bytes"] + late["bpscompress/saved_bytes"]
        assert dense == 8 * run.weights.nbytes
        assert least < late["bpscompress/ratio"] < most
        assert 0 < early["bpscompress/waited_seconds"] < late["bpscompress/waited_seconds"]
        assert late["loss"] < early["loss"]


@each_framework
def test_under_local_steps_the_framework_exchanges_nothing_in_a_step(results, framework):
    for ours, plain in results(framework, "traffic"):
        assert len(set(ours)) == 1
        assert len(set(plain)) == 4


@each_framework
@each_launcher
@pytest.mark.parametrize("scenario", ["resume_local", "resume_gradients"])
def test_a_resumed_run_has_the_same_bits(results, framework, launcher, scenario):
    assert_resumed(results(framework, scenario, launcher))


@is_slow
@each_framework
@pytest.mark.parametrize("scenario", RESUMES)
def test_so_it_has_with_other_codecs_precisions_and_models(results, framework, scenario):
    ranks = results(framework, scenario)

    assert_resumed(ranks)
    assert np.isfinite(ranks[0][0].weights).all()
    assert not np.array_equal(ranks[0][0].weights, ranks[0][0].evaluated[0])
    if "fp16" in scenario:  # only rank 1 has overflowed
        scales = [256, 128] if "local" in scenario else [128, 128]
        assert [resumed.scale for _, resumed in ranks] == scales


@is_slow
@each_framework
def test_a_checkpoint_of_the_framework_alone_is_taken_with_a_warning(job_with, framework):
    job = job_with(framework, "resume_without_us")
    (plain, without_codec, local), (*_, other) = job["resume_without_us"]

    assert job.output.count("the checkpoint has no state of bpscompress") == 2
    assert_allclose(without_codec.weights, plain.weights, atol=1e-6)
    assert_all_equal(local.weights, other.weights)
    assert np.abs(local.weights - plain.weights).mean() < np.abs(plain.saved - plain.weights).mean()


@is_slow
@each_framework
def test_a_run_may_resume_with_another_codec_or_method(results, framework):
    first, second = results(framework, "resume_otherwise")

    for one, other in zip(first, second, strict=True):
        assert_all_equal(one.weights, other.weights)
        assert len(one.batches) == 4
        assert np.corrcoef(one.weights, first[-1].weights)[0, 1] > 0.99


@is_slow
@each_framework
@pytest.mark.parametrize("launcher", ["servers", "torchrun"])
def test_all_workers_stop_when_one_wishes_to(results, framework, launcher):
    first, second = results(framework, "stopping", launcher)

    # Accelerate's trigger is seen at once. A vote takes 1 step, or under local steps a round of 3,
    # among which Trainer counts the end of an epoch.
    late = {"accelerate": (2, 2), "transformers": (4, 3), "lightning": (5, 3)}[framework]
    for own in first, second:
        assert [len(run.batches) for run in own] == [2, late[0], 4, 2, late[1], 4]
    for one, other in zip(first, second, strict=True):
        assert_all_equal(one.weights, other.weights)


@is_slow
@each_framework
@pytest.mark.parametrize("launcher", ["servers", "torchrun"])
def test_after_an_exception_on_all_workers_the_script_can_resume(results, framework, launcher):
    ranks = results(framework, "all_raise", launcher)

    for way in range(2):
        assert_resumed([own[way] for own in ranks])


@is_slow
@each_framework
@pytest.mark.parametrize("launcher", ["servers", "torchrun"])
def test_an_exception_that_one_worker_catches_reaches_the_other(job_with, framework, launcher):
    job = job_with(framework, "one_raises", launcher)

    assert (heard := job.folder / "one_raises/heard").exists(), job.output[-8000:]
    assert "worker 1" in heard.read_text()
    assert "stopped with ZeroDivisionError: in step 1" in heard.read_text()


@is_slow
@pytest.mark.parametrize(
    ("framework", "launcher", "workers"),
    [("transformers", "accelerate", 3), ("accelerate", "python", 1), ("lightning", "python", 3)],
)
def test_a_job_of_another_size_resumes_under_the_frameworks_own_launcher(
    jobs, framework, launcher, workers
):
    Launched(jobs, framework, "servers", ["resume_local", "resume_gradients"])["resume_gradients"]
    job = Launched(jobs, framework, launcher, ["resume_elsewhere"], workers, "second")

    assert job.done.returncode == 0, job.output[-8000:]
    assert "has no state of bpscompress" not in job.output
    assert "starts with no residual" not in job.output
    for way in zip(*job["resume_elsewhere"], strict=True):
        assert_all_equal(*(resumed.weights for _, resumed in way))
        whole, resumed = way[0]
        assert len(resumed.batches) == 4
        # It has moved from the checkpoint in much the same direction as the first job did.
        moves = [each.weights - whole.saved for each in (whole, resumed)]
        assert np.corrcoef(moves)[0, 1] > 0.5


@is_slow
def test_trainer_ends_with_rank_0s_best_model_and_rotates_our_files(results):
    (steps, files, best, last), (other_steps, _, _, others) = results("transformers", "best_model")

    assert steps == other_steps == 12
    assert files == ["checkpoint-12/bpscompress.state", "checkpoint-4/bpscompress.state"]
    assert_all_equal(best, last, others)


@is_slow
def test_trainer_resumes_where_the_hosts_share_no_disk(results):
    first, second = results("transformers", "own_disks")

    assert_all_equal(*(weights for own in (first, second) for weights, _ in own))
    assert first[0][1] > 0 == second[0][1]


@is_slow
def test_trainer_evaluates_trains_twice_and_then_saves_the_model_that_all_hold(results):
    for (losses, saved, weights, history), other in zip(
        *results("transformers", "twice"), strict=True
    ):
        assert losses[1] < losses[0]
        assert_all_equal(saved, weights, other[2])
        assert [each["bpscompress/ratio"] > 4 for each in history] == [True, True]


@is_slow
def test_an_interrupted_trainer_holds_the_agreed_weights(results):
    (step, weights), (_, others) = results("transformers", "interrupted")

    assert step == 5
    assert_all_equal(weights, others)


@is_slow
def test_under_accelerate_one_worker_may_evaluate_and_save_the_agreed_model(results):
    (meddled, (own, *agreed)), (undisturbed, _) = results("accelerate", "by_mode")[0]

    assert_all_equal(*agreed)
    assert not np.array_equal(own, agreed[0])
    assert_all_equal(meddled, undisturbed)


@is_slow
def test_lightning_trains_with_two_optimizers_by_hand_and_fits_again(results):
    for (first, saved, second), other in zip(*results("lightning", "manual"), strict=True):
        assert_all_equal(first, saved, other[0])
        assert_all_equal(second, other[2])
        assert not np.array_equal(first, second)


@is_slow
def test_lightnings_early_stopping_and_its_averaged_metrics_work(results):
    (steps, metric, weights), other = results("lightning", "callbacks")

    assert (steps, metric) == (8, other[1])
    assert_all_equal(weights, other[2])


@is_slow
def test_under_lightning_one_workers_sigterm_has_all_save_and_stop(results):
    assert results("lightning", "sigterm") == [[2, 2, True]] * 2


REFUSALS = {
    "transformers": ["already", "before train()", "FSDP", "int5x", "every", "GPT2LMHeadModel"],
    "accelerate": ["already", "DeepSpeed", "hook already", "has prepared", "every=2 on worker 1"],
    "lightning": ["ddp_comm_hook", "int5x", "devices=3"],
}


@is_slow
@each_framework
def test_what_cannot_work_is_refused_by_name(results, framework):
    for messages in results(framework, "refusals"):
        for message, phrase in zip(messages, REFUSALS[framework], strict=True):
            assert phrase in str(message)


ALONE = """
import torch
from accelerate import Accelerator
accelerator = Accelerator()
model = torch.nn.Linear(2, 2)
prepared = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
import bpscompress.accelerate
bpscompress.accelerate.attach(accelerator, *prepared)
"""


@is_slow
@pytest.mark.parametrize("launcher", ["servers", "torchrun"])
def test_workers_that_accelerate_does_not_know_of_do_not_train_alone(jobs, launcher):
    (jobs.cwd / "train.py").write_text(ALONE)

    done = jobs.call([*command_for(launcher, 2), "train.py"], CUDA_VISIBLE_DEVICES="")

    assert done.returncode
    assert "so they would not train together. Import bpscompress.accelerate" in done.stderr


@is_slow
@each_framework
def test_a_missing_framework_names_its_extra(jobs, framework):
    script = f"import sys; sys.modules['{framework}'] = None; import bpscompress.{framework}"

    done = jobs.call([sys.executable, "-c", script])

    assert f'pip install ".[{framework}]"' in done.stderr
