"""A loss, z-loss, a block's term, a schedule and a callback of one's own, all at once, against a plain loop."""

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import reference
from tests.support.jobs import ROOT, read_metrics
from tests.support.scenarios import full, run_scenario

SETTINGS = {"experimental.custom_import": "tests.support.plugins", "model.name": "penalized", "model.n_layers": 2}
SETTINGS |= {"training.loss": "focal", "focal.gamma": 1.5, "training.z_loss": 0.01, "largest.decay": 0.8}
SETTINGS |= {"lr_scheduler.name": "inverse_sqrt", "lr_scheduler.warmup_steps": 2, "checkpoint.enable": True}
SETTINGS |= {"training.max_norm": 0.5}  # which every step exceeds, so that stepping in backward replays


def plain_loop(initial, batches):
    """Each step's line of metrics, and the first gradients."""
    weights = {name: weight.clone().requires_grad_() for name, weight in initial.items()}
    optimizer, lines, average = torch.optim.AdamW(weights.values(), betas=(0.9, 0.95), weight_decay=0.1), [], 0
    for step, (inputs, labels) in enumerate(batches, 1):
        states = []
        logits = reference.llama_logits(weights, inputs, 4, block_outputs=states)
        log_probability = logits.log_softmax(-1).gather(-1, labels[..., None])
        line = {
            "loss": -log_probability.mean(),
            "objective": -((1 - log_probability.exp()) ** 1.5 * log_probability).mean(),
            "z_loss": logits.logsumexp(-1).square().mean(),
            "size": torch.stack(states).square().mean(),
        }
        optimizer.zero_grad()
        (line["objective"] + 0.01 * line["z_loss"] + 0.5 * len(states) * line["size"]).backward()
        if step == 1:
            first = {name: weight.grad.clone() for name, weight in weights.items()}
        average = 0.8 * average + 0.2 * max(weight.grad.abs().max() for weight in weights.values())
        line |= {"largest_gradient": average, "grad_norm": torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)}
        optimizer.param_groups[0]["lr"] = lr = 2e-3 * min(step / 2, (2 / step) ** 0.5)
        optimizer.step()
        lines.append({"lr": lr, **{name: value.item() for name, value in line.items()}})
    return lines, first


@pytest.mark.parametrize(
    "scenario",
    [
        *("ac early tensorboard", "pp=2 tp=2 early"),
        *full("single", "pp=2 ZBVZeroBubble fsdp=2", "tp=2 whole-logits accumulate", "cp=2 offload early"),
        *full("fsdp=2 tp=2 compile early", "ddp=2 ac-op"),
    ],
)
def test_the_seams_give_a_plain_loops_run_through_a_resume(jobs, scenario):
    first = run_scenario(jobs, scenario, SETTINGS | {"training.steps": 3})
    second = jobs.run(SETTINGS | {"training.steps": 4, "job.dump_folder": first.dump})
    expected, gradients = plain_loop(first.whole("initial"), first.batches + second.batches)
    torch.testing.assert_close(first.whole("gradients"), gradients, rtol=0, atol=1e-6)
    for line, values in zip(read_metrics(first.dump), expected, strict=True):
        assert {name: line[name] for name in values} == pytest.approx(values, rel=2e-5)
    assert "largest_gradient" in first.output
    if "tensorboard" in scenario:
        assert all(first.column("replayed"))
        (events,) = (first.dump / "tb").iterdir()
        logged = [scalar.value for scalar in EventAccumulator(str(events)).Reload().Scalars("largest_gradient")]
        assert logged == pytest.approx([line["largest_gradient"] for line in expected[:3]], rel=2e-5)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_is_one_short_file(path):
    is_whole_model = path.stem in ("gemma3", "lora", "speedrun")
    assert len(path.read_text().splitlines()) < (220 if is_whole_model else 60)
