"""Validation, mixing, streaming and the token cache, on real ranks."""

import json
import math
import subprocess
import sys
import time

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support import tokenizers
from tests.support.jobs import END_TOKEN, ROOT, command, read_metrics
from tests.support.reference import llama_logits
from tests.support.scenarios import full, full_rows, run_scenario
from torchtitan.checkpoint.manifest import Manifest
from torchtitan.data.mix_history import rows_of_step
from torchtitan.data.tokens.encoders import TextEncoder

FIXED_WEIGHTS = {"optimizer.lr": 0, "training.steps": 1, "validation.enable": True}


def summed_loss(weights, tokens, seq_len, end_token=None):
    tokens = torch.tensor(tokens).long()
    sequences = (tokens[start : start + seq_len + 1] for start in range(0, len(tokens) - 1, seq_len))
    logits = (
        (llama_logits(weights, sequence[None, :-1], 4, end_token=end_token)[0], sequence[1:]) for sequence in sequences
    )
    return sum(F.cross_entropy(*pair, reduction="sum").item() for pair in logits)


@pytest.mark.parametrize(
    ("scenario", "length", "workers"),
    [
        ("single", 300, 0),
        ("accumulate", 300, 0),
        ("pp=2", 300, 0),
        ("pp=2 ZBVZeroBubble accumulate", 300, 0),
        ("fsdp=2", 310, 0),  # three batches against two
        ("fsdp=2", 20, 0),  # one against none
        *full_rows(("fsdp=2", 20, 2), ("pp=2 Interleaved1F1B fsdp=2", 300, 0)),
        *full_rows(("accumulate", 300, 2), ("fsdp=2", 310, 2), ("tp=2 cp=2 masked", 300, 0)),
        *full_rows(("pp=2 tp=2 cp=2", 300, 0), ("compile ac offload", 300, 0)),
    ],
)
def test_validation_counts_every_token_once(jobs, tmp_path, scenario, length, workers):
    tokens = np.load(jobs.tokens)[:length]
    np.save(tmp_path / "held.npy", tokens)
    settings = {"validation.dataset_path": tmp_path / "held.npy", "validation.dataloader.num_workers": workers}
    settings |= {"validation.seq_len": 32, "validation.local_batch_size": 2}
    job = run_scenario(jobs, scenario, FIXED_WEIGHTS | settings)
    (line,) = read_metrics(job.dump, "validation_loss")
    expected = summed_loss(job.whole("initial"), tokens, 32, END_TOKEN if "masked" in scenario else None) / (length - 1)
    assert (line["validation_tokens"], line["validation_bits_per_byte"]) == (length - 1, None)
    assert line["validation_loss"] == pytest.approx(expected, rel=0, abs=1e-5)


@pytest.mark.parametrize("scenario", ["fsdp=2 never early", *full("pp=2 InterleavedZeroBubble fsdp=2 tied", "tp=2")])
def test_validation_leaves_training_unchanged(jobs, scenario):
    settings = {"validation.held_out_share": 0.1, "training.steps": 5}
    plain = run_scenario(jobs, scenario, settings)
    validating = {"validation.enable": True, "validation.freq": 2, "validation.steps": 2}
    job = run_scenario(jobs, scenario, settings | validating)
    torch.testing.assert_close(job.whole("weights"), plain.whole("weights"), rtol=0, atol=0)
    lines = read_metrics(job.dump, "validation_loss")
    assert [(line["step"], line["validation_tokens"]) for line in lines] == [(step, 2 * 24 * 24) for step in (2, 4, 5)]


def test_a_held_out_share_is_never_trained_on_and_gives_bits_per_byte(jobs, tmp_path):
    (tmp_path / "text.txt").write_text("a" * 899 + "é" * 49 + "z")
    settings = {"training.dataset_path": tmp_path / "text.txt", "validation.held_out_share": 0.1, "training.steps": 4}
    job = jobs.run(FIXED_WEIGHTS | settings)
    assert set(torch.cat([labels for _, labels in job.batches]).unique().tolist()) == {ord("a")}
    (line,) = read_metrics(job.dump, "validation_loss")
    total = summed_loss(job.whole("initial"), [*("é" * 49 + "z").encode(), END_TOKEN], 24)
    assert line["validation_bits_per_byte"] == pytest.approx(total / math.log(2) / 98)
    assert line["validation_perplexity"] == pytest.approx(math.exp(total / 99), rel=1e-5)


@pytest.mark.parametrize("workers", full(0, 2))
def test_a_mixture_with_a_stream_is_exact_through_resumes_at_other_ranks(jobs, tmp_path, workers):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"body": "s" * (5 + n % 40)}) + "\n" for n in range(200)))
    datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["l" * 999]})).save_to_disk(tmp_path / "saved")
    stream = {"dataset": "hf:json", "dataset_path": str(tmp_path / "a.jsonl"), "text_field": "body"}
    sources = [stream | {"weight": 0.7}, {"dataset_path": str(tmp_path / "saved"), "weight": 0.3}]
    settings = {"training.dataset_path": None, "training.sources": sources, "lr_scheduler.total_steps": 10}
    settings |= {f"validation.{key}": value for key, value in stream.items()} | {"validation.enable": True}
    unbroken = jobs.run(settings | {"training.steps": 10})
    assert sum((inputs == ord("l")).any(1).sum() for inputs, _ in unbroken.batches) == 72
    assert "saved: 1,728 tokens, 1.76 passes" in unbroken.output and "a.jsonl: 4,032 tokens" in unbroken.output

    settings |= {
        "checkpoint.enable": True,
        "job.dump_folder": tmp_path / "out",
        "training.dataloader.num_workers": workers,
    }
    batches = []
    for scenario, steps in [("fsdp=2", 2), ("fsdp=3", 4), ("pp=2", 10)]:
        batches += run_scenario(jobs, scenario, settings | {"training.steps": steps}).batches
    torch.testing.assert_close(batches, unbroken.batches)
    last, expected = (read_metrics(dump, "validation_loss")[-1] for dump in (tmp_path / "out", unbroken.dump))
    assert last == pytest.approx(expected, rel=1e-5)


def test_a_dropped_stream_resumes_from_its_position_after_checkpoints_in_other_layouts(jobs, tmp_path):
    """A document is one sequence, and so is each number of the token file."""
    rows = (json.dumps({"text": f"{number:03}" + "s" * 19}) + "\n" for number in range(64))
    (tmp_path / "a.jsonl").write_text("".join(rows))
    np.save(tmp_path / "b.npy", np.arange(128, 182).repeat(24))
    stream = {"dataset": "hf:json", "dataset_path": str(tmp_path / "a.jsonl")}
    local = {"dataset_path": str(tmp_path / "b.npy")}
    settings = {"training.dataset_path": None, "checkpoint.enable": True, "job.dump_folder": tmp_path / "out"}
    settings |= {"model.n_layers": 1, "training.stream_lanes": 4}
    mixes = [[stream | {"weight": 3}, local | {"weight": 1}], [local], [local | {"weight": 5}, stream | {"weight": 7}]]
    rows = []
    for step, (scenario, sources) in enumerate(zip(["single", "fsdp=2", "single"], mixes, strict=True), 1):
        job = run_scenario(jobs, scenario, settings | {"training.steps": step, "training.sources": sources})
        rows += job.batches[0][0].tolist()
    assert len(set(map(tuple, rows))) == 72 and sum(ord("s") in row for row in rows) == 18 + 14
    assert "b.npy resumes after 30 sequences" in job.output and "a.jsonl resumes after 18 sequences" in job.output
    assert "b.npy: 960 tokens" in job.output
    history = Manifest.read(tmp_path / "out/checkpoint/step-3").run.history
    named = [source["name"].endswith("a.jsonl") for step in (1, 2, 3) for source, _ in rows_of_step(history, step)]
    assert named == [ord("s") in row for row in rows]


@pytest.mark.parametrize(("text", "message"), [("", "is empty"), ("short", "less than one sequence")])
def test_too_little_data_is_refused(jobs, tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    assert message in jobs.run({"training.dataset_path": tmp_path / "a.txt"}, status=2).output


def tokenize_slowly():
    real = TextEncoder.encode
    TextEncoder.encode = lambda *arguments: print("BUILDING", flush=True) or time.sleep(6) or real(*arguments)


def test_ranks_that_start_together_build_the_cache_once_and_outlast_their_timeout(jobs, tmp_path):
    (tmp_path / "a.txt").write_text(tokenizers.TEXT)
    settings = {"training.dataset_path": tmp_path / "a.txt", "comm.init_timeout_seconds": 4, "training.steps": 1}
    assert run_scenario(jobs, "ddp=2", settings, prepare=tokenize_slowly).output.count("BUILDING") == 1


def test_prepare_survives_a_kill_and_training_finds_its_cache(jobs, tmp_path):
    (tmp_path / "a.txt").write_text(tokenizers.TEXT * 20)
    values = {"training.dataset_path": tmp_path / "a.txt", "training.data_cache_path": tmp_path / "cache"}
    values["model.tokenizer_path"] = tokenizers.write_rank_file(tmp_path / "ranks")
    flags = [f"--{name}={value}" for name, value in values.items()]
    killed = subprocess.Popen([sys.executable, "-m", "torchtitan", "prepare", *flags], cwd=ROOT)
    while killed.poll() is None and not any(tmp_path.glob("cache/*.draft")):
        time.sleep(0.001)
    killed.kill()
    assert killed.wait() < 0 and not any(tmp_path.glob("cache/*.json"))
    assert "Tokenizing" in command("prepare", *flags).stdout and not any(tmp_path.glob("cache/*.draft"))
    assert "Tokenizing" not in jobs.run(values | {"model.vocab_size": None, "training.steps": 1}).output
