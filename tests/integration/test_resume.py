"""A run resumes from a checkpoint in any layout, and logs or refuses what has changed."""

import json

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from tests.support.jobs import read_metrics
from tests.support.scenarios import full, run_scenario

pytestmark = pytest.mark.filterwarnings("ignore:.*assuming the intent")
SAVING = {"checkpoint.enable": True, "lr_scheduler.total_steps": 20}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "chain",
    [
        ("fsdp=2 tied", "pp=2 DualPipeV tied early", "pp=2 tied offload", "tp=2 tied", "pp=3 LoopedBFS tied", "tied"),
        *full(
            ("single", "fsdp=4 early", "pp=2 Interleaved1F1B tp=2", "pp=2 ZBVZeroBubble cp=2 early", "fsdp=2", "early"),
            ("pp=2 fsdp=2 tp=2 compile", "fsdp=3 tp=2 early", "ddp=2 fsdp=2", "fsdp=2 tp=2 workers", "foreach", "cp=2"),
        ),
    ],
    ids=["tied", "untied", "large"],
)
def test_a_chain_of_resumes_through_layouts_follows_the_reference(jobs, chain):
    settings, earlier = SAVING | {"job.dump_folder": jobs.new_folder("dump")}, None
    for scenario, steps in zip(chain, (2, 5, 9, 13, 17, 20), strict=True):
        job = run_scenario(jobs, scenario, settings | {"training.steps": steps})
        if earlier:
            assert_identical(job.whole("initial"), earlier.whole("weights"))
            assert "Changed since the checkpoint" in job.output
        earlier = job
    oracle, lines = jobs.baseline(job.values)[1], read_metrics(job.dump)
    assert [line["step"] for line in lines] == list(range(1, 21))
    assert [line["loss"] for line in lines] == pytest.approx(oracle.losses, rel=0, abs=1e-4)
    assert [line["grad_norm"] for line in lines] == pytest.approx(oracle.norms, rel=1e-3)
    assert set(map(int, job.whole("step").values())) == {20}


@pytest.mark.full
def test_shards_that_do_not_divide_are_saved_and_loaded_at_the_right_offsets(jobs):
    settings, earlier = SAVING | {"job.dump_folder": jobs.new_folder("dump"), "model.ffn_hidden_dim": 7}, None
    for steps, scenario in enumerate(("fsdp=3 tp=2", "single", "fsdp=3 tp=2"), 1):
        job = run_scenario(jobs, scenario, settings | {"training.steps": steps})
        if earlier:
            assert_identical(job.whole("initial"), earlier.whole("weights"))
            assert "the state is resharded" in job.output
        earlier = job


def test_a_checkpoint_has_upstreams_names_and_no_pickled_state(jobs):
    job = run_scenario(jobs, "pp=2 Interleaved1F1B", SAVING | {"training.steps": 2})
    folder = job.dump / "checkpoint/step-2"
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    assert all(isinstance(entry, TensorStorageMetadata) for entry in entries.values())
    assert [name for name in entries if name.startswith("lr_scheduler")] == ["lr_scheduler.last_epoch"]
    assert {"output.weight", "optimizer.state.layers.4.attention.wq.weight.exp_avg", "train_state.step"} < set(entries)
    assert json.loads((folder / "manifest.json").read_text())["format_version"] == 3
    assert (folder / "config.toml").exists() and (folder / "tokenizer/tokenizer.model").exists()


def test_replicas_resume_the_learning_rate_during_warm_up(jobs):
    settings = SAVING | {"lr_scheduler.warmup_steps": 8, "checkpoint.interval": 2, "training.steps": 6}
    uninterrupted = run_scenario(jobs, "ddp=2 groups", settings)
    again = {"job.dump_folder": uninterrupted.dump, "checkpoint.load_step": 4}
    assert_identical(
        run_scenario(jobs, "ddp=2 groups", settings | again).whole("weights"), uninterrupted.whole("weights")
    )


def test_a_seed_checkpoint_changes_nothing_and_wins_over_the_seed(jobs):
    settings = SAVING | {"training.steps": 1}
    seeded = {"job.dump_folder": jobs.run(settings | {"checkpoint.create_seed_checkpoint": True}).dump}
    plain, job = jobs.run(settings), jobs.run(settings | seeded | {"checkpoint.load_only": True})
    assert_identical(job.whole("weights"), plain.whole("weights"))
    assert set(map(int, job.whole("step").values())) == {1} and not (job.dump / "checkpoint/step-1").exists()
    assert_identical(jobs.run(settings | seeded | {"debug.seed": 5}).whole("initial"), plain.whole("initial"))


@pytest.fixture(scope="module")
def saved(jobs):
    return jobs.run(SAVING | {"training.steps": 4, "checkpoint.interval": 2})


def resume(jobs, saved, changes, **options):
    """From the shared run's last checkpoint, without adding to its folder."""
    folder = {"checkpoint.folder": saved.dump / "checkpoint", "checkpoint.load_only": True}
    return jobs.run(SAVING | folder | {"training.steps": 6} | changes, **options)


def test_learning_rate_length_and_batch_can_change_and_the_log_lists_them(jobs, saved):
    changes = {"optimizer.lr": 1e-4, "training.global_batch_size": 12, "training.local_batch_size": 12}
    job = resume(jobs, saved, changes | {"lr_scheduler.total_steps": None})
    assert job.column("lr") == pytest.approx([1e-4 * 2 / 3, 1e-4 / 3])
    assert_identical(torch.cat([inputs for inputs, _ in job.batches]), resume(jobs, saved, {}).batches[0][0])
    for change in ("optimizer.lr: 0.002 → 0.0001; applies", "training.steps: 4 → 6; the run", "global batch: 24 → 12"):
        assert change in job.output


def test_another_shape_tokenizer_or_dataset_is_refused_by_name(jobs, saved, tmp_path):
    np.save(tmp_path / "other.npy", np.load(jobs.tokens)[::-1])
    (tmp_path / "tokenizer.model").write_bytes(
        (saved.dump / "checkpoint/step-4/tokenizer/tokenizer.model").read_bytes()
    )
    (tmp_path / "tiktoken.json").write_text('{"pattern": ".", "special": {"a": 257, "b": 256}, "bos": "a", "eos": "b"}')
    other_data, other_tokenizer = {"training.dataset_path": tmp_path / "other.npy"}, {"model.tokenizer_path": tmp_path}
    for changes, message in [
        ({"model.n_heads": 8, "model.n_kv_heads": 4}, "model.n_heads was 4 and is now 8"),
        ({"model.rope_theta": 10}, "model.rope_theta was 500000.0"),
        ({"training.seq_len": 12}, "training.seq_len was 24"),
        (other_data, "--checkpoint.exclude_from_loading dataloader"),
        (other_tokenizer, "--checkpoint.allow_tokenizer_change"),
    ]:
        assert message in resume(jobs, saved, changes, status=2).output
    ahead = {"checkpoint.exclude_from_loading": ["dataloader"], "checkpoint.allow_tokenizer_change": True}
    job = resume(jobs, saved, other_data | other_tokenizer | ahead)
    assert job.column("step") == [5, 6]
    assert_identical(job.batches, jobs.run(other_data | {"training.steps": 2}).batches)


def test_moved_data_is_the_same_data(jobs, saved, tmp_path):
    (tmp_path / "moved.npy").write_bytes(jobs.tokens.read_bytes())
    moved = resume(jobs, saved, {"training.dataset_path": tmp_path / "moved.npy"})
    assert_identical(moved.whole("weights"), resume(jobs, saved, {}).whole("weights"))


def test_excluded_state_is_reset_in_another_layout(jobs, saved):
    changes = {
        "checkpoint.exclude_from_loading": ["lr_scheduler", "optimizer"],
        "parallelism.tensor_parallel_degree": 2,
    }
    job = resume(jobs, saved, changes, ranks=2)
    assert job.column("lr") == saved.column("lr")[:2] and set(map(int, job.whole("step").values())) == {2}


def test_an_initial_load_applies_only_until_the_run_has_a_checkpoint(jobs, saved):
    settings = SAVING | {"checkpoint.initial_load_path": saved.dump / "checkpoint/step-4", "training.steps": 1}
    dump = jobs.new_folder("dump")
    (dump / "checkpoint/step-1").mkdir(parents=True)  # a save that never ended
    first = jobs.run(settings | {"job.dump_folder": dump})
    assert_identical(first.whole("initial"), saved.whole("weights"))
    second = jobs.run(settings | {"job.dump_folder": dump, "training.steps": 2})
    assert_identical(second.whole("initial"), first.whole("weights"))
    whole_state = jobs.run(settings | {"checkpoint.initial_load_model_only": False, "training.steps": 6})
    assert_identical(whole_state.whole("weights"), resume(jobs, saved, {}).whole("weights"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_last_checkpoint_with_only_weights_loads_but_does_not_resume(jobs, dtype):
    settings = SAVING | {"checkpoint.last_save_model_only": True, "checkpoint.export_dtype": dtype, "training.steps": 2}
    job = run_scenario(jobs, "fsdp=2", settings)
    same_folder = settings | {"job.dump_folder": job.dump}
    assert "Nothing to train" in jobs.run(same_folder).output and len(read_metrics(job.dump)) == 2
    assert "holds only weights" in jobs.run(same_folder | {"training.steps": 3}, status=2).output
    loaded = jobs.run({"checkpoint.initial_load_path": job.dump / "checkpoint/step-2", "training.steps": 1})
    rounded = {name: weight.to(getattr(torch, dtype)).float() for name, weight in job.whole("weights").items()}
    assert_identical(loaded.whole("initial"), rounded)


@pytest.mark.parametrize("style", ["v0.2.2", *full("older")])
def test_upstreams_weights_load(jobs, saved, tmp_path, style):
    weights = saved.whole("weights")
    rest = {"train_state": {"step": torch.tensor(7)}, "dataloader": {"dp_rank_0": b"pickled"}}
    state = weights if style == "v0.2.2" else {"model": weights | {"freqs_cis": torch.ones(4, dtype=torch.complex64)}}
    dcp.save(state | rest, checkpoint_id=tmp_path / "step-7", no_dist=True)
    settings = {"checkpoint.initial_load_path": tmp_path / "step-7", "training.steps": 1}
    assert_identical(run_scenario(jobs, "pp=2 tp=2", settings).whole("initial"), weights)
    assert "layers.4" in jobs.run(settings | {"model.n_layers": 4}, status=2).output
    assert "output weight of its own" in jobs.run(settings | {"model.tie_embeddings": True}, status=2).output
    assert "another trainer" in jobs.run(SAVING | {"checkpoint.folder": tmp_path}, status=2).output


def test_weights_that_were_asked_for_are_never_replaced_by_random_ones(jobs, saved, tmp_path):
    for changes, message in [
        ({"checkpoint.load_step": 7, "checkpoint.folder": saved.dump / "checkpoint"}, "step 7. It has steps 2, 4"),
        ({"checkpoint.load_step": 7}, "step 7. It has none"),
        ({"checkpoint.load_only": True}, "holds no checkpoint"),
        ({"checkpoint.initial_load_path": tmp_path / "absent"}, "does not exist"),
        ({"checkpoint.initial_load_path": saved.dump / "checkpoint"}, "Name one step"),
    ]:
        job = jobs.run(SAVING | changes, status=2)
        assert message in job.output and not (job.dump / "metrics.jsonl").exists()


def test_tensorboard_shows_one_curve_through_a_resume_and_a_trial(jobs):
    same_folder = SAVING | {"job.dump_folder": jobs.new_folder("dump"), "metrics.enable_tensorboard": True}
    first = jobs.run(same_folder | {"training.steps": 2})
    jobs.run(same_folder | {"checkpoint.load_only": True, "optimizer.lr": 0.01, "training.steps": 4})
    resumed = jobs.run(same_folder | {"training.steps": 4})
    (events,) = (resumed.dump / "tb").iterdir()
    scalars = EventAccumulator(str(events)).Reload().Scalars("loss_metrics/global_avg_loss")
    assert [scalar.value for scalar in scalars] == pytest.approx(first.column("loss") + resumed.column("loss"))
