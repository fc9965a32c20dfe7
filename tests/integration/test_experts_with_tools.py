"""Experts with evaluation, per-layer norms, skipped steps, conversations, frozen weights and generation."""

import json
import math
import os
from fnmatch import fnmatchcase

import pytest
import torch

from tests.integration.test_chat import our_answer
from tests.integration.test_experts import SPARSE
from tests.integration.test_layer_norms import by_layer
from tests.support import chat, probe, reference
from tests.support.jobs import Job, _fork, as_flags, read_metrics
from tests.support.probe import Spike
from tests.support.scenarios import full, full_rows, run_scenario
from torchtitan import load_config
from torchtitan.optim import spikes
from torchtitan.run import Run

TINY = SPARSE | {"training.steps": 3}
MIXTRAL = {"model.name": "mixtral", "model.n_layers": 2, "model.n_experts": 4, "model.expert_hidden_dim": 16}


def metric(job, name):
    return [metrics.get(name) for metrics in job.column("metrics")]


@pytest.mark.parametrize("active", [1, 2])
def test_a_router_that_cannot_learn_gives_a_warning(active):
    config = load_config([], MIXTRAL | {"model.n_active_experts": active, "model.vocab_size": 259})
    assert any("no gradient" in notice for notice in Run(config).shape.notices(config.model)) == (active == 1)


@pytest.mark.parametrize("scenario", ["pp=2 bf16", *full("pp=2 offload")])
def test_a_pipeline_rank_may_have_no_experts(jobs, scenario):
    settings = MIXTRAL | {"model.dense_layers": "0", "training.steps": 1}
    assert math.isfinite(run_scenario(jobs, scenario, settings).column("loss")[0])


@pytest.mark.full
def test_muon_works_with_a_rank_that_holds_no_expert(jobs):
    settings = MIXTRAL | {"optimizer.name": "Muon", "training.steps": 2}
    alone, divided = (run_scenario(jobs, scenario, settings) for scenario in ("single", "fsdp=3 early"))
    torch.testing.assert_close(divided.whole("weights"), alone.whole("weights"), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("scenario", "patterns"),
    full_rows(
        ("fsdp=2 ep=2 ac early", ["*.experts.*"]),
        ("tp=2 ep=2 early", ["*.router.*", "*.experts.w2"]),
        # The first all-to-all then carries rows that need no gradient, and weights that do.
        ("fsdp=2 ep=2 early", ["tok_embeddings.*", "layers.0.attention*", "layers.0.ffn_norm.*"]),
        ("pp=2 ZBVZeroBubble fsdp=2 ep=2", ["*.moe.*"]),
    ),
)
def test_frozen_experts_or_routers_leave_the_rest_to_train_as_in_the_reference(jobs, scenario, patterns):
    job = run_scenario(jobs, scenario, TINY | {"model.frozen": patterns})
    initial = jobs.baseline(jobs.values(TINY))[0].whole("initial")
    frozen = {name for name in initial if any(fnmatchcase(name, pattern) for pattern in patterns)}
    oracle = reference.train(initial, job.batches, job.values, frozen=frozen)
    torch.testing.assert_close(job.whole("gradients"), oracle.gradients, rtol=0, atol=1e-6)
    assert job.column("loss") == pytest.approx(oracle.losses, rel=0, abs=1e-4)


@pytest.mark.full
def test_a_layers_norms_count_each_expert_and_router_once(jobs):
    job = run_scenario(jobs, "fsdp=2 tp=2 ep=2 early", TINY | {"metrics.layer_norms": True, "training.steps": 1})
    before, after = job.whole("initial"), job.whole("weights")
    expected = by_layer("grad_norm", job.whole("gradients")) | by_layer("weight_norm", after)
    expected |= by_layer("update_norm", {name: after[name] - before[name] for name in after})
    assert {name: metric(job, name)[0] for name in expected} == pytest.approx(expected, rel=1e-4)


def watch_for_spikes_from_the_start():
    spikes.WARMUP = 2


@pytest.mark.full
def test_skipped_steps_do_not_update_the_tokens_per_expert(jobs):
    settings = TINY | {"training.steps": 5, "training.spike_sigma": 1000, "optimizer.lr": 0}
    options = {"prepare": watch_for_spikes_from_the_start, "spikes": [Spike(3, "tok_embeddings.weight", 1e6)]}
    job = run_scenario(jobs, "fsdp=2 ep=2 early", settings | {"training.skip_steps": "4"}, **options)
    assert job.column("skipped_spike")[2] and metric(job, "balance_loss")[3] is None
    learnt_from = [job.batches[step - 1] for step in (1, 2, 5)]
    expected = reference.train(job.whole("initial"), learnt_from, job.values).experts.metrics[-1]
    assert metric(job, "balance_loss")[4] == pytest.approx(expected["balance_loss"], rel=1e-5)


@pytest.mark.full
def test_conversations_train_the_same_when_ranks_split_the_padding_and_the_model_then_answers(jobs, tmp_path):
    data = chat.write_rows(tmp_path / "a.jsonl", [chat.talk("up", "the value"), chat.talk("down", "is not")] * 4)
    settings = MIXTRAL | {"model.balance_loss": 0.1, "model.vocab_size": None, "training.dataset_path": data}
    settings |= {"model.tokenizer_path": chat.write_tokenizer(tmp_path / "tokenizer", "chatml")}
    settings |= {"training.seq_len": 64, "training.global_batch_size": 4, "training.local_batch_size": 4}
    settings |= {"optimizer.lr": 1e-2, "job.sample_tokens": 0}
    alone = jobs.run(settings | {"training.steps": 40, "checkpoint.enable": True})
    divided = run_scenario(jobs, "cp=2 tp=2 ep=4", settings | {"training.steps": 2, "lr_scheduler.total_steps": 40})
    assert (alone.batches[0][0][:, -2] == 0).any(), "a row should end in padding"
    torch.testing.assert_close(divided.whole("gradients"), alone.whole("gradients"), rtol=0, atol=1e-6)
    for name in ("balance_loss", "expert_imbalance"):
        assert metric(divided, name) == pytest.approx(metric(alone, name)[:2], rel=1e-4)
    assert our_answer(alone.dump / "checkpoint/step-40", "down") == "is not\n"


@pytest.mark.full
def test_eval_with_expert_parallelism_where_one_rank_runs_out_of_data(jobs, tmp_path):
    data = {"validation.dataset_path": jobs.tokens, "validation.steps": 1, "training.global_batch_size": 6}
    settings = data | {"validation.enable": True, "checkpoint.enable": True, "training.local_batch_size": 6}
    run = jobs.run(MIXTRAL | settings | {"training.steps": 2})
    flags = data | {"parallelism.expert_parallel_degree": 2, "training.local_batch_size": 2}
    flags |= {"training.mixed_precision_param": "float32"}
    arguments, ranks = ["eval", str(run.dump / "checkpoint/step-2"), "--json", *as_flags(flags)], []
    for rank in "01":
        (tmp_path / rank).mkdir()
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        environment = {**os.environ, **place, "TORCHTITAN_LAUNCH_FOLDER": str(tmp_path)}
        ranks.append(_fork(probe.run_command, environment, arguments, tmp_path / rank, tmp_path))
    assert Job(tmp_path, {}, ranks).wait().statuses == [0, 0], (tmp_path / "0/stderr").read_text()
    (logged,) = read_metrics(run.dump, "validation_loss")
    scored = json.loads((tmp_path / "0/stdout").read_text())
    assert scored["loss"] == pytest.approx(logged["validation_loss"], rel=0, abs=1e-5)
