"""Keys that do not affect the training itself. Each test checks the key's own effect."""

import gc
import json
import re

import pytest
import torch

from tests.support.scenarios import run_scenario
from torchtitan.trainer import Trainer


def test_keys_for_what_a_run_writes(jobs):
    settings = {"job.print_config": True, "job.save_config_file": "a/config.json", "job.sample_tokens": 5}
    settings |= {"checkpoint.enable": True, "checkpoint.enable_first_step_checkpoint": True, "training.steps": 3}
    job = jobs.run(settings)
    assert "[optimizer]\nname = " in job.output
    assert json.loads((job.dump / "a/config.json").read_text())["training"]["steps"] == 3
    assert sorted(path.name for path in job.dump.glob("checkpoint/step-*")) == ["step-1", "step-3"]
    assert 3 < len(re.search(r"Sample: (.*)", job.output)[1]) < 30


def test_each_rank_can_write_its_own_events(jobs):
    settings = {"metrics.enable_tensorboard": True, "metrics.save_tb_folder": "b", "metrics.save_for_all_ranks": True}
    job = run_scenario(jobs, "fsdp=2", settings | {"training.steps": 1})
    assert sorted(path.parent.name for path in job.dump.glob("b/*/*/events*")) == ["rank_0", "rank_1"]


def leave_a_cycle_in_each_step():
    def run(trainer):
        gc.callbacks.append(
            lambda phase, _: phase == "stop" and trainer.state.step and print(f"collected at {trainer.state.step}")
        )
        for _ in trainer.steps():
            cycle = [torch.zeros(1)]
            cycle.append(cycle)
            del cycle
        gc.callbacks.pop()

    Trainer.run = run


def test_garbage_is_collected_at_the_chosen_steps_only(jobs):
    output = jobs.run({"training.gc_freq": 3, "training.steps": 7}, prepare=leave_a_cycle_in_each_step).output
    assert re.findall(r"collected at ([1-6])", output) == ["3", "6"] and "reference cycles" not in output
    output = jobs.run({"training.gc_debug": True, "training.steps": 2}, prepare=leave_a_cycle_in_each_step).output
    assert "1 tensors were kept alive by reference cycles" in output


def use_a_kernel_that_is_not_deterministic():
    def run(trainer):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))

    Trainer.run = run


@pytest.mark.parametrize("warn_only", [False, True])
def test_a_kernel_that_is_not_deterministic_fails_or_warns(jobs, warn_only):
    settings = {"debug.deterministic_warn_only": warn_only}
    job = jobs.run(settings, prepare=use_a_kernel_that_is_not_deterministic, status=int(not warn_only))
    assert "does not have a deterministic implementation" in job.output
