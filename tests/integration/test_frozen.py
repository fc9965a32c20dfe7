"""Frozen weights stay as they are in every layout, and the others train as in the reference loop."""

import shutil

import pytest
import torch

from tests.support import reference
from tests.support.scenarios import full_rows, run_scenario
from torchtitan.checkpoint.state import CheckpointReader

# With the word "lists", the first of two pipeline ranks has only the embedding, and so nothing to train.
FROZEN = ("tok_embeddings.", "layers.0.", "layers.3.ffn_norm.", "norm.")
SETTINGS = {"checkpoint.enable": True, "lr_scheduler.warmup_steps": 3, "training.max_norm": 0.3}
SETTINGS["model.frozen"] = [f"{prefix}*" for prefix in FROZEN]
FLOAT8 = {"model.converters": ["float8"], "quantize.linear.float8.emulate": True, "model.ffn_hidden_dim": 64}


def saved_weights(job, step):
    saved = CheckpointReader(job.dump / f"checkpoint/step-{step}")
    names = [name for name in saved.entries if name.endswith(".weight") and not name.startswith("clipping.")]
    if job.values.get("model.tie_embeddings"):
        names.remove("output.weight")
    return saved.read({name: saved.empty_like(name) for name in names})


@pytest.fixture(scope="module")
def first_steps():
    return {}


def route(name):
    return {"optimizer.early_step_clipping": name, "optimizer.clip_warmup": 5}  # which clips exactly until then


@pytest.mark.parametrize(
    ("scenario", "extra"),
    [
        ("tp=2", {}),
        ("pp=2 lists early", {}),
        ("pp=2 ZBVZeroBubble tied", {}),
        *full_rows(*((scenario, {}) for scenario in ("fsdp=2 tp=2 early", "tp=2 tied whole-logits", "pp=2 tied"))),
        *full_rows(*((scenario, {}) for scenario in ("pp=2 lists fsdp=2 inf-norm", "pp=2 lists tied offload early"))),
        *full_rows(*((scenario, {}) for scenario in ("pp=2 DualPipeV fsdp=2", "ddp=2 ac early", "cp=2 compile"))),
        *full_rows(("pp=2 InterleavedZeroBubble tp=2", {}), ("pp=2 lists early", route("adaptive"))),
        *full_rows(("tp=2", FLOAT8), ("fsdp=2 early", FLOAT8)),
    ],
)
def test_a_checkpoint_from_one_rank_resumes_with_the_same_weights_frozen(jobs, first_steps, tmp_path, scenario, extra):
    alone = " ".join(word for word in scenario.split() if word in ("tied", "inf-norm"))
    settings = SETTINGS | extra | {"lr_scheduler.total_steps": 3}
    if (key := repr((alone, extra))) not in first_steps:
        seed = run_scenario(jobs, alone, settings | {"checkpoint.create_seed_checkpoint": True})
        first_steps[key] = (
            saved_weights(seed, 0),
            run_scenario(jobs, alone, settings | {"training.steps": 1}),
        )
    initial, first = first_steps[key]
    settings |= {"training.steps": 3, "job.dump_folder": shutil.copytree(first.dump, tmp_path / "dump")}
    job = run_scenario(jobs, scenario, settings)

    frozen, last = {name for name in initial if name.startswith(FROZEN)}, saved_weights(job, 3)
    assert len(frozen) == 12 and {name for name in initial if torch.equal(initial[name], last[name])} == frozen
    assert job.whole("exp_avg").keys() == initial.keys() - frozen
    if extra is not FLOAT8:
        oracle = reference.train(initial, first.batches + job.batches, job.values, frozen=frozen)
        assert job.column("loss") == pytest.approx(oracle.losses[1:], rel=0, abs=1e-4)
        assert job.column("grad_norm") == pytest.approx(oracle.norms[1:], rel=1e-3)


def test_a_model_with_nothing_to_train_is_refused(jobs):
    assert "Every weight of the model is frozen" in jobs.run({"model.frozen": ["*"]}, status=2).output


def test_what_is_frozen_may_change_at_a_resume(jobs):
    settings = (
        SETTINGS | route("adaptive") | {"lr_scheduler.total_steps": 3, "job.dump_folder": jobs.new_folder("dump")}
    )
    run_scenario(jobs, "early", settings | {"training.steps": 2})
    job = run_scenario(jobs, "pp=2 lists early", settings | {"training.steps": 3, "model.frozen": ["layers.1.*"]})
    counts = job.whole("step")
    assert not any(name.startswith("layers.1.") for name in counts)
    assert all(count == (1 if name.startswith(FROZEN) else 3) for name, count in counts.items())
    unfrozen, factor = "tok_embeddings.weight", 0.3 / job.column("grad_norm")[0]
    torch.testing.assert_close(job.whole("exp_avg")[unfrozen], 0.1 * factor * job.whole("gradients")[unfrozen])
