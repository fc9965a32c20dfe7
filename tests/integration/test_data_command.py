"""`torchtitan data`, against the batches that a trainer took."""

import json
import logging
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.support.jobs import as_flags
from torchtitan import build_trainer, load_config
from torchtitan.cli import data
from torchtitan.config.parsing import flatten
from torchtitan.errors import UserError
from torchtitan.utils.log import logger

TINY = {"model.dim": 16, "model.n_layers": 1, "model.n_heads": 1, "model.ffn_hidden_dim": 16, "training.seq_len": 8}


@pytest.fixture
def printed(capsys, monkeypatch):
    monkeypatch.delenv("NGPU", raising=False)
    monkeypatch.setattr(logger, "handlers", [logging.NullHandler()])

    def show(values, step, *options):
        capsys.readouterr()
        assert data.main(["--step", str(step), *map(str, options), *as_flags(values)]) == 0
        return capsys.readouterr()

    return show


@pytest.fixture
def shown(printed):
    def rows(values, steps, *options):
        lines = printed(values, steps[0], "--count", len(steps), "--json", *options).out.splitlines()
        return [json.loads(line) for line in lines]

    return rows


def train(values):
    """The inputs and labels of each row that a trainer takes, by step."""
    taken = {}
    with build_trainer(load_config(as_flags(values))) as trainer:
        next_batch = trainer.loader.next_batch

        def observed():
            batch = next_batch()
            taken[trainer.state.step + 1] = list(zip(batch.inputs.tolist(), batch.labels.tolist(), strict=True))
            return batch

        trainer.loader.next_batch = observed
        trainer.run()
    return taken


def by_step(rows):
    steps = {}
    for row in rows:
        steps.setdefault(row["step"], []).append((row["inputs"], row["labels"]))
    return steps


def write_rows(path, field, letters):
    texts = ("".join(np.random.default_rng(n).choice(list(letters), 5 + n % 9)) for n in range(40))
    path.write_text("".join(json.dumps({field: text}) + "\n" for text in texts))
    return str(path)


def test_past_and_future_steps_match_the_trainer_through_every_change(tmp_path, shown, printed):
    np.save(tmp_path / "tokens.npy", np.arange(200, dtype=np.uint16) % 47)
    tokens = {"dataset_path": str(tmp_path / "tokens.npy")}
    text = {"dataset_path": write_rows(tmp_path / "text.jsonl", "body", "abcdefgh"), "text_field": "body"}
    stream = {"dataset": "hf:json", "dataset_path": write_rows(tmp_path / "stream.jsonl", "text", "ABCDEFGH")}
    values = TINY | {"job.dump_folder": tmp_path / "run", "checkpoint.enable": True, "training.stream_lanes": 2}
    starts = [
        {"training.sources": [text, stream | {"weight": 2}], "training.local_batch_size": 4, "training.steps": 3},
        {"training.sources": [tokens, text], "training.local_batch_size": 3, "training.steps": 5},
        {"training.sources": [stream, tokens], "training.steps": 8, "training.skip_steps": "7"},
        {"training.local_batch_size": 5, "checkpoint.load_step": 5, "training.steps": 7, "training.skip_steps": "6"},
        {"checkpoint.load_step": -1, "checkpoint.exclude_from_loading": "dataloader", "training.steps": 9},
    ]
    taken, branches = {}, []
    for changes, first in zip(starts, (1, 4, 6, 6, 8), strict=True):
        values |= changes
        predicted = by_step(shown(values, range(first, values["training.steps"] + 1)))
        assert predicted == train(values)
        taken |= predicted
        branches.append(predicted)

    def stamps():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "run").rglob("*")}

    before, written = stamps(), {"job.config_file": tmp_path / "run/config.toml"}
    rows = shown(written, range(1, 10))
    assert by_step(rows) == taken
    for step in (3, 7, 9):
        assert by_step(shown(written, [step])) == {step: taken[step]}
    assert {row["step"] for row in rows if row["skipped_listed"]} == {6}
    assert "skipped by" in printed(written, 6).out and "skipped by" not in printed(written, 7).out
    assert [row["skipped_listed"] for row in shown(values | {"training.skip_steps": "11"}, [10, 11])][4:6] == [
        False,
        True,
    ]
    for row in rows:
        has_small_letters = ord("a") <= max(token % 256 for token in row["inputs"])
        assert has_small_letters == (row["source"] == text["dataset_path"]) == (row["files"] == [text["dataset_path"]])
    assert {row["source"] for row in rows if row["step"] == 4} == {tokens["dataset_path"], text["dataset_path"]}
    assert "through 0 samples" in printed(written, 6).err  # the stream starts from the checkpoint of step 5
    archived = {"checkpoint.initial_load_path": tmp_path / "run/checkpoint/set-aside/branch-1/step-8"}
    archived |= {"checkpoint.initial_load_model_only": False, "checkpoint.enable": False}
    assert by_step(shown(written | archived, [6, 7, 8])) == branches[2]
    assert stamps() == before

    # Without the earlier checkpoints, a stream is read from its beginning, and the dropped source's field is unknown.
    for step in (3, 5):
        shutil.rmtree(tmp_path / f"run/checkpoint/step-{step}")
    assert by_step(shown(written, [7])) == {7: taken[7]}
    with pytest.raises(UserError, match=r"trained on .*text.jsonl, which cannot be opened as it was"):
        shown(written, [4])
    assert by_step(
        shown(values | {"training.sources": [text, tokens], "checkpoint.exclude_from_loading": None}, [4])
    ) == {4: taken[4]}
    with pytest.raises(UserError, match="seq_len was 8"):
        shown(values | {"training.seq_len": 4, "checkpoint.exclude_from_loading": None}, [10])


def test_a_checkpoint_of_format_1_gives_the_rows_that_it_records(tmp_path, shown, monkeypatch):
    fixtures = Path(__file__).parents[1] / "fixtures/format_1"
    runs = json.loads((fixtures / "expected.json").read_text())
    with tarfile.open(fixtures / "checkpoints.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(fixtures)
    for name, first in (("even_mix", 2), ("local", 4)):
        values = {setting.name: setting.value for setting in flatten(runs[name]["settings"], "")}
        values["job.dump_folder"] = tmp_path / name
        steps = by_step(shown(values, range(first, 10))).values()
        assert [[inputs for inputs, _ in rows] for rows in steps] == runs[name]["rows"][first - 1 :]
    with pytest.raises(UserError, match="does not record what step 3"):  # its batch size had changed
        shown(values, [3])


def test_a_far_step_of_local_data_needs_no_reading_and_follows_the_ranks(tmp_path, shown, printed, monkeypatch):
    np.save(tmp_path / "tokens.npy", np.arange(200, dtype=np.uint16))
    values = TINY | {"job.dump_folder": tmp_path / "run", "training.dataset_path": tmp_path / "tokens.npy"}
    alone, on_two = shown(values, [2 * 10**10 - 1, 2 * 10**10]), shown(values, [10**10], "--world_size", 2)
    assert len(on_two) == 16 and [row["inputs"] for row in on_two] == [row["inputs"] for row in alone]
    warnings = printed(values, 101).err
    assert "assumed to be 1" in warnings and "ends at step 100" in warnings
    assert not (tmp_path / "run").exists()
    monkeypatch.setenv("NGPU", "1")  # as in the script of a job on two nodes
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert shown(values, [10**10]) == on_two


def test_text_is_marked_and_cannot_drive_the_terminal(tmp_path, printed):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a\x1b[2J\n.txt").write_text("[red]é\x1b[2J\nstep 9\u202e\n.")
    values = {"training.dataset_path": tmp_path / "data", "training.seq_len": 23, "training.local_batch_size": 1}
    assert printed(values, 1).out.split("\n") == [
        rf"step 1, row 0: {tmp_path}/data ({tmp_path}/data/a\x1b[2J\n.txt), 23 tokens to train on",
        "  - <|begin_of_text|>",
        r"  + [red]é\x1b[2J↵",
        r"  + step 9\u202e↵",
        "  + .",
        "",
    ]


def test_only_the_answers_of_a_conversation_are_marked(tmp_path, shown, printed):
    turns = [{"role": "user", "content": "Q?"}, {"role": "assistant", "content": "A."}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns}))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    (tmp_path / "chat.jinja").write_text(template + "{% if add_generation_prompt %}assistant: {% endif %}")
    values = TINY | {"training.dataset_path": tmp_path / "chats.jsonl", "model.chat_template": tmp_path / "chat.jinja"}
    values |= {"job.dump_folder": tmp_path / "run", "training.seq_len": 32, "training.local_batch_size": 1}
    assert by_step(shown(values, [1])) == train(values | {"training.epochs": 1})
    assert printed(values, 1).out.split("\n")[1:] == [
        "  - user: Q?<|end_of_text|>assistant: ",
        "  + A.<|end_of_text|>",
        "",
    ]
