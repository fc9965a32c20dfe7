"""Spikes and training.skip_steps are skipped identically in every layout, whether or not stepping in backward."""

import math
import os
import shutil
import signal
from functools import partial

import numpy as np
import pytest
import torch

from tests.support import reference
from tests.support.jobs import as_flags, read_metrics
from tests.support.probe import Spike
from tests.support.scenarios import full, full_rows, run_scenario
from torchtitan.build import build_trainer
from torchtitan.config.manager import load_config
from torchtitan.errors import JobError
from torchtitan.trainer import Trainer

FIRST, LAST = "output.weight", "tok_embeddings.weight"  # in the order in which gradients arrive
TINY = {"model.dim": 32, "model.n_layers": 2, "training.seq_len": 8}
SKIPPING = TINY | {"training.spike_sigma": 6, "training.skip_steps": "1,68-69", "training.max_skipped_steps": 2}
SKIPPING |= {"training.steps": 76, "checkpoint.enable": True, "checkpoint.interval": 67, "metrics.log_freq": 50}
# One in the warm-up, which is only clipped; then a run of skipped steps of every kind, and two more.
SPIKES = (Spike(20, FIRST, 3), Spike(70, LAST, math.nan), Spike(71, LAST, 300), Spike(72, FIRST, 1e4, 200))
SPIKES += (Spike(74, FIRST, 10),)


@pytest.fixture(scope="module")
def unbroken(jobs):
    return jobs.run(SKIPPING, spikes=SPIKES)


@pytest.fixture(scope="module")
def oracle(unbroken):
    """A plain implementation of spike skipping."""
    window, steps = [], iter(range(1, 77))

    def clip(gradients):
        norm = math.hypot(*(gradient.double().norm() for gradient in gradients.values()))
        if next(steps) in (1, 68, 69) or math.isnan(norm):
            return list(gradients)
        limit = np.mean(window[-128:]) + 6 * np.std(window[-128:], ddof=1) if len(window) >= 64 else math.inf
        window.append(min(norm, limit))
        for gradient in gradients.values():
            gradient *= min(1, unbroken.values["training.max_norm"] / norm)
        return list(gradients) if norm > limit else []

    return reference.train(unbroken.whole("initial"), unbroken.batches, unbroken.values, SPIKES, clip=clip)


def steps_with(job, flag):
    return [line["step"] for line in read_metrics(job.dump) if line[flag]]


def assert_follows(job, oracle):
    ran = [(step, loss) for step, loss in zip(job.column("step"), job.column("loss"), strict=True) if loss == loss]
    assert [loss for _, loss in ran] == pytest.approx([oracle.losses[step - 1] for step, _ in ran], rel=0, abs=1e-4)
    torch.testing.assert_close(job.whole("weights"), oracle.weights, rtol=0, atol=1e-4)
    assert set(map(int, job.whole("step").values())) == {69}
    assert "skipped 7 (9.2%), of which 3 as spikes and 3 by training.skip_steps" in job.output


def test_skipped_steps_follow_the_reference_and_are_logged_and_counted(unbroken, oracle):
    assert_follows(unbroken, oracle)
    assert steps_with(unbroken, "skipped") == [1, 68, 69, 70, 71, 72, 74]
    assert steps_with(unbroken, "skipped_spike") == [71, 72, 74]
    assert steps_with(unbroken, "skipped_listed") == [1, 68, 69]
    lines = {line["step"]: line for line in read_metrics(unbroken.dump)}
    assert (lines[69]["loss"], lines[69]["tokens_per_second"], lines[69]["tokens_seen"]) == (None, 0, 69 * 24 * 8)
    assert lines[74]["grad_norm"] > lines[74]["spike_limit"] and not lines[74]["clipped"]
    assert unbroken.output.count("skipped: a spike") == unbroken.output.count("skipped: it is in training.skip") == 3


@pytest.mark.parametrize(
    "scenario", ["fsdp=2 early", *full("pp=2 early", "pp=2 ZBVZeroBubble", "tp=2 early", "offload early")]
)
def test_the_recent_norms_resume_in_any_layout_and_mode(jobs, unbroken, oracle, scenario):
    """The first step after the resume is in skip_steps, and is checkpointed and validated before any other has run."""
    start = {"checkpoint.initial_load_path": unbroken.dump / "checkpoint/step-67", "checkpoint.interval": 68}
    start |= {"checkpoint.initial_load_model_only": False, "validation.enable": True, "validation.freq": 68}
    job = run_scenario(jobs, scenario, SKIPPING | start | {"validation.steps": 1}, spikes=SPIKES)
    assert_follows(job, oracle)
    limits = [[line.get("spike_limit") for line in read_metrics(each.dump)[-5:]] for each in (job, unbroken)]
    assert all(limits[0]) and limits[0] == pytest.approx(limits[1], rel=1e-4)
    assert [line["step"] for line in read_metrics(job.dump, "validation_loss")] == [68, 76]
    assert (job.dump / "checkpoint/step-68").exists()


def trainer_for(jobs, changes):
    return build_trainer(load_config(as_flags(jobs.values(TINY | {"debug.deterministic": None} | changes))))


def scale_last_gradient(trainer, factors):
    """`factors` maps a step to the factor on its embedding gradient."""
    run, parameter = trainer.executor.forward_backward, trainer.executor.parts[0].tok_embeddings.weight

    def scaled(batch, on_final):
        def report(each):
            if each is parameter:
                each.grad *= factors.get(trainer.state.step + 1, 1)
            on_final(each)

        return run(batch, report)

    trainer.executor.forward_backward = scaled


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype", "max_norm"),
    [("Muon", "bfloat16", 0), *full_rows(("AdamW", "float32", 0), ("Adam", "bfloat16", 0), ("Muon", "float32", 100))],
)
def test_a_skipped_step_leaves_weights_and_state_as_they_were(jobs, name, dtype, max_norm, in_backward):
    settings = {"optimizer.name": name, "optimizer.state_dtype": dtype, "training.max_norm": max_norm}
    settings |= {"optimizer.early_step_in_backward": in_backward, "training.spike_sigma": 6, "training.skip_steps": 4}
    with trainer_for(jobs, settings) as trainer:
        trainer.optimizers.spike_limit.norms.extend([2.0, 3.0] * 32)
        scale_last_gradient(trainer, {5: 1e4})
        steps, live = trainer.steps(), trainer.optimizers.state_dict() | trainer.executor.parts[0].state_dict()
        assert not any(next(steps).skipped for _ in range(3))
        before = {key: tensor.clone() for key, tensor in live.items()}
        assert next(steps).skipped_listed
        torch.testing.assert_close(live, before, rtol=0, atol=0)
        spike = next(steps)
        assert spike.skipped and spike.skipped_spike and spike.replayed == in_backward
    for key, tensor in live.items():  # an undo is exact up to a few rounding errors
        error = (tensor.float() - before[key].float()).norm()
        assert error <= in_backward * 8 * torch.finfo(tensor.dtype).eps * before[key].float().norm(), key


def test_listed_steps_do_not_hide_a_run_that_has_diverged(jobs):
    with trainer_for(jobs, {"training.skip_steps": "2,4", "training.max_skipped_steps": 3}) as trainer:
        scale_last_gradient(trainer, dict.fromkeys(range(1, 21), math.nan))
        with pytest.raises(JobError, match="not finite in 3 steps in a row, up to step 5"):
            trainer.run()


def signal_on_last_rank_at(step):
    def train_step(trainer, real=Trainer._train_step):
        if (trainer.state.step + 1, trainer.world.rank + 1) == (step, trainer.world.size):
            os.kill(os.getpid(), signal.SIGTERM)
        return real(trainer)

    Trainer._train_step = train_step


def test_a_signal_stops_and_saves_among_listed_steps(jobs):
    settings = TINY | {"training.skip_steps": "1-10,30", "checkpoint.enable": True}
    job = run_scenario(jobs, "pp=2", settings, prepare=partial(signal_on_last_rank_at, 3))
    assert job.column("step") == [1, 2, 3] and (job.dump / "checkpoint/step-3").exists()
    assert "No effect in a run of 20 steps: 30 in training.skip_steps" in job.output


def test_changing_skip_steps_rolls_back_again(jobs, unbroken, tmp_path):
    back = SKIPPING | {"job.dump_folder": shutil.copytree(unbroken.dump, tmp_path / "run"), "checkpoint.load_step": 67}

    def start_of(listed):
        with trainer_for(jobs, back | {"training.skip_steps": listed}) as trainer:
            step = trainer.state.step
            trainer.run()
            return step

    assert [start_of(listed) for listed in ("68-75", "68 - 75", "68-76")] == [67, 76, 67]


def test_the_recent_norms_are_reset_with_the_optimizer(jobs, unbroken):
    start = {"checkpoint.initial_load_path": unbroken.dump / "checkpoint/step-67"}
    start |= {"checkpoint.initial_load_model_only": False, "checkpoint.exclude_from_loading": "optimizer"}
    with trainer_for(jobs, SKIPPING | start) as trainer:
        assert trainer.state.step == 67 and not trainer.optimizers.spike_limit.norms


def test_with_corrupt_batches_it_ends_nearer_to_the_clean_run_than_clipping_does(jobs):
    """A corrupt batch is one byte over and over, as from a corrupt stretch of a file."""
    steps, corrupt = 100, [66, 67, 68, 75, 76, 77]
    settings = {"model.n_layers": 1, "model.n_heads": 2, "model.vocab_size": None, "training.dataset_path": None}
    settings |= {"training.seq_len": 16, "training.global_batch_size": 16, "training.local_batch_size": 16}
    settings |= {"training.steps": steps, "training.max_norm": 1, "optimizer.lr": 0.01, "metrics.log_freq": steps}
    settings |= {"validation.enable": True, "validation.freq": steps, "validation.steps": steps // 8}
    settings |= {"validation.local_batch_size": 64, "lr_scheduler.warmup_steps": 10, "training.loss_chunk_tokens": None}
    settings |= {"job.dump_folder": jobs.new_folder("dump"), "checkpoint.enable": True, "checkpoint.interval": 65}
    with trainer_for(jobs, settings) as trainer:  # the steps that all three runs share
        assert next(record for record in trainer.steps() if record.step == 65)

    def train(sigma, bad_steps):
        with trainer_for(jobs, settings | {"training.spike_sigma": sigma, "checkpoint.load_only": True}) as trainer:

            def next_batch(real=trainer.loader.next_batch):
                batch, step = real(), trainer.state.step + 1
                return batch.map(lambda tokens: torch.full_like(tokens, ord("e"))) if step in bad_steps else batch

            trainer.loader.next_batch = next_batch
            records = list(trainer.steps())
            weights = torch.cat([weight.detach().flatten() for weight in trainer.executor.parts[0].parameters()])
        return weights, records[-1].validation.loss, [record.step for record in records if record.skipped]

    clean, clipped, skipping = train(0, []), train(0, corrupt), train(6, corrupt)
    distances = [((run[0] - clean[0]).norm() / clean[0].norm()).item() for run in (clipped, skipping)]
    print(f"losses {clean[1]:.4f} {clipped[1]:.4f} {skipping[1]:.4f}, distances {distances}, skipped {skipping[2]}")
    assert skipping[2] == corrupt and not clipped[2]
    assert distances[1] < distances[0] and abs(skipping[1] - clean[1]) < abs(clipped[1] - clean[1])
