"""training.batch_schedule, against runs that were resumed by hand with each batch size."""

import json
import logging
import re

import pytest
import torch

from tests.support import chat
from tests.support.jobs import as_flags, read_metrics
from torchtitan import build_trainer, load_config
from torchtitan.cli import data, estimate
from torchtitan.errors import UserError
from torchtitan.utils.log import logger

SEQ_LEN = 8


def schedule(*pairs):
    return {"training.batch_schedule": [{"tokens": tokens, "global_batch_size": size} for tokens, size in pairs]}


# The second entry starts within step 3, and the third exactly after step 5.
SCHEDULE = schedule((0, 2), (40, 6), (144, 4))
SIZES = [2, 2, 2, 6, 6, 4, 4, 4]
TINY = {
    "model.dim": 16,
    "model.n_layers": 1,
    "model.n_heads": 1,
    "model.n_kv_heads": 1,
    "training.seq_len": SEQ_LEN,
    "training.steps": None,
    "training.global_batch_size": None,
    "training.local_batch_size": 2,
    "lr_scheduler.warmup_steps": 2,
    "checkpoint.enable": True,
    "checkpoint.interval": 100,
}
WHOLE = SCHEDULE | {"training.max_tokens": sum(SIZES) * SEQ_LEN}


def train(values, until=None, reload=None):
    """Each step's record and inputs. `reload` is (after this step, to that step)."""
    records, inputs = {}, {}
    with build_trainer(load_config(as_flags(values))) as trainer:
        next_batch = trainer.loader.next_batch

        def observed():
            batch = next_batch()
            inputs[trainer.state.step + 1] = batch.inputs.tolist()
            return batch

        trainer.loader.next_batch = observed
        for record in trainer.steps():
            records[record.step] = record
            if reload and record.step == reload[0]:
                trainer.request_reload(reload[1])
                reload = None
            if record.step == until:
                break
    return list(records.values()), inputs


def column(records, *names):
    return [[getattr(record, name) for name in names] for record in records]


def results(records):
    return column(records, "loss", "lr", "tokens_seen", "flops_seen", "global_batch_size", "replayed")


@pytest.fixture
def printed(capsys, monkeypatch):
    monkeypatch.delenv("NGPU", raising=False)
    monkeypatch.setattr(logger, "handlers", [*logger.handlers, logging.NullHandler()])

    def run(command, values, *options):
        capsys.readouterr()
        assert command.main([*map(str, options), "--json", *as_flags(values)]) == 0
        return capsys.readouterr().out

    return run


def shown_inputs(printed, values):
    steps = {}
    for row in map(json.loads, printed(data, values, "--step", 1, "--count", len(SIZES)).splitlines()):
        steps.setdefault(row["step"], []).append(row["inputs"])
    return steps


def test_it_trains_as_a_run_that_is_resumed_with_each_size(jobs, logged):
    common = TINY | {"lr_scheduler.decay_ratio": 0, "optimizer.early_step_in_backward": True, "training.max_norm": 0.1}
    records, inputs = train(values := jobs.values(common | WHOLE))
    assert "need more memory from step 4" in logged()
    assert "= 48 tokens a step, in steps 4-5, up to 144 tokens" in logged()
    by_hand, expected_records, expected_inputs = jobs.values(common), [], {}
    for last_step, size in ((3, 2), (5, 6), (8, 4)):
        leg = train(by_hand | {"training.steps": last_step, "training.global_batch_size": size})
        expected_records, expected_inputs = expected_records + leg[0], expected_inputs | leg[1]
    assert inputs == expected_inputs and results(records) == results(expected_records)
    assert [record.replayed for record in records] == [size == 2 for size in SIZES]
    lines = read_metrics(values["job.dump_folder"])
    assert [line["global_batch_size"] for line in lines] == SIZES
    assert len({line["flops_seen"] / line["tokens_seen"] for line in lines}) == 1


@pytest.mark.full
def test_reading_ahead_in_a_bucket_takes_the_same_rows(jobs, bucket):
    (bucket / "tokens.npy").write_bytes(jobs.tokens.read_bytes())
    _, inputs = train(jobs.values(TINY | WHOLE | {"training.dataset_path": bucket / "tokens.npy"}))
    assert inputs == train(jobs.values(TINY | WHOLE))[1]


@pytest.mark.full
def test_conversations_come_in_the_order_of_a_fixed_size(jobs, tmp_path):
    chat.write_tokenizer(tmp_path / "tokenizer", "chatml")
    common = TINY | {
        "model.tokenizer_path": tmp_path / "tokenizer",
        "model.vocab_size": 521,
        "training.seq_len": 160,
        "training.dataset_path": chat.write_rows(tmp_path / "chat.jsonl", chat.conversations(30)),
    }
    _, scheduled = train(jobs.values(common | schedule((0, 2), (600, 4)) | {"training.steps": 4}))
    _, fixed = train(jobs.values(common | {"training.steps": 6}))
    assert list(scheduled.values()) == [fixed[1], fixed[2], fixed[3] + fixed[4], fixed[5] + fixed[6]]


def test_resumes_rollbacks_and_the_data_command_cross_a_change(jobs, printed):
    records, inputs = train(jobs.values(TINY | WHOLE))
    tokens_left = [208, 192, 144, 96, 64, 32]
    assert [record.lr / 2e-3 for record in records] == pytest.approx([0.5, 1, *(n / 208 for n in tokens_left)])

    values = jobs.values(TINY | WHOLE | {"checkpoint.interval": 3})
    assert shown_inputs(printed, values) == inputs
    first, _ = train(values, until=3)
    assert shown_inputs(printed, values) == inputs
    rest, later_inputs = train(values, reload=(7, 3))
    assert results(first + rest) == results(records)
    assert later_inputs == {step: inputs[step] for step in range(4, 9)}
    assert shown_inputs(printed, values) == inputs


def test_a_change_at_a_resume_logs_both_rates_and_a_schedule_avoids_the_jump(jobs, logged):
    values = jobs.values(TINY | {"training.max_tokens": 320, "checkpoint.interval": 10})
    before, _ = train(values, until=10)
    values["checkpoint.load_only"] = True
    fixed, _ = train(values | {"training.global_batch_size": 10})
    rates = f"learning rate: {before[-1].lr:.2e} → {fixed[0].lr:.2e}"
    assert re.search(f"2 → 10 sequences, and the {rates}.*training.batch_schedule", logged())
    assert fixed[0].lr == pytest.approx(2e-3 * 2 / 10)

    # Its first entry is past, so it need not fit the local batch, and the tokens so far are those really seen.
    scheduled, _ = train(values | schedule((0, 3), (100, 10), (10_000, 20)))
    assert [record.lr for record in scheduled] == pytest.approx([2e-3 * 160 / 288, 2e-3 * 80 / 288])
    assert "the entries of training.batch_schedule at 10,000 tokens" in logged()


@pytest.mark.full
@pytest.mark.parametrize(
    ("excluded", "sizes", "factors"),
    [
        ("dataloader", [6, 4, 4], [112 / 176, 64 / 176, 32 / 176]),
        ("lr_scheduler", [6, 4, 4], [0.5, 1, 1]),
        # The 4 steps that the schedule has done count at the first size, so its 7 steps are all of 16 tokens.
        ("train_state", [2, 2, 2], [3 / 5, 2 / 5, 1 / 5]),
    ],
)
def test_the_batch_size_follows_the_step_count_when_state_is_reset(jobs, excluded, sizes, factors):
    values = jobs.values(TINY | SCHEDULE | {"training.steps": 7, "checkpoint.interval": 4})
    train(values, until=4)
    records, _ = train(values | {"checkpoint.exclude_from_loading": [excluded]})
    assert [record.global_batch_size for record in records[:3]] == sizes
    assert [record.lr / 2e-3 for record in records[:3]] == pytest.approx(factors)


def test_flops_seen_keeps_the_cost_of_an_earlier_sequence_length(jobs):
    values = jobs.values(TINY | {"training.steps": 2})
    (short, _), _ = train(values)
    longer = {"training.steps": 4, "training.seq_len": 32, "checkpoint.exclude_from_loading": ["dataloader"]}
    (third, fourth), _ = train(values | longer)
    long_step = fourth.flops_seen - third.flops_seen
    assert long_step > 4 * short.flops_seen and third.flops_seen == 2 * short.flops_seen + long_step


@pytest.mark.full
def test_a_rollback_to_a_size_that_does_not_fit_is_refused(jobs):
    values = jobs.values(TINY | WHOLE | {"checkpoint.interval": 1})
    train(values, until=5)
    with pytest.raises(UserError, match="= 6 is not a multiple of local_batch_size 4"):
        train(values | {"training.local_batch_size": 4}, reload=(6, 4))


def test_the_estimate_has_the_largest_size_and_the_whole_duration(jobs, printed):
    values = jobs.values(TINY | {"optimizer.early_step_in_backward": True})
    figures = json.loads(printed(estimate, values | WHOLE, "--memory_gib", 1))
    fixed = {size: json.loads(printed(estimate, values | {"training.global_batch_size": size})) for size in set(SIZES)}
    assert figures["steps"] == len(SIZES) and figures["memory_gib"] == fixed[6]["memory_gib"] != fixed[2]["memory_gib"]
    assert figures["run_hours"] * 3600 == pytest.approx(sum(fixed[size]["step_seconds"] for size in SIZES))
    for layout in figures["layouts"]:
        assert re.search("local_batch_size [12] ", layout["flags"]) and "global_batch_size" not in layout["flags"]


def test_the_estimate_of_a_resumed_run_says_that_its_steps_are_the_remaining_ones(jobs, capsys):
    values = jobs.values(TINY | WHOLE | {"checkpoint.interval": 5})
    assert estimate.main(as_flags(values)) == 0 and "h for 8 steps" in capsys.readouterr().out
    train(values, until=6)
    assert estimate.main(as_flags(values)) == 0 and "h for the remaining 3 steps" in capsys.readouterr().out


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.full)])
def test_ranks_hand_over_the_lanes_of_a_stream(jobs, tmp_path, printed, workers):
    for number in range(3):
        rows = (json.dumps({"text": f"<{number}:{index}>" + "x" * (index % 7)}) for index in range(30))
        (tmp_path / f"{number}.jsonl").write_text("\n".join(rows))
    stream = {"dataset": "hf:json", "dataset_path": f"{tmp_path}/*.jsonl", "weight": 1}
    mix = {
        "training.dataset_path": None,
        "training.sources": [{"dataset_path": str(jobs.tokens), "weight": 1}, stream],
        "training.stream_lanes": 3,
        "training.local_batch_size": 1,
        "training.dataloader.num_workers": workers,
    }
    job = jobs.run(TINY | WHOLE | mix, ranks=2)
    assert job.column("global_batch_size") == SIZES
    never_trained = job.values | {"job.dump_folder": tmp_path / "other"}
    for values in (never_trained, job.values):
        shown = shown_inputs(printed, values)
        assert all(torch.equal(inputs, torch.tensor(shown[step])) for step, (inputs, _) in enumerate(job.batches, 1))
