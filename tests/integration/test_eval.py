"""`torchtitan eval`, against transformers and against a run's own validation."""

import json
import logging
import math
import os
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import Qwen2Config, Qwen2ForCausalLM

from tests.support import probe, tokenizers
from tests.support.jobs import Job, _fork, as_flags, command
from torchtitan import build_trainer, load_config
from torchtitan.cli import eval as eval_command
from torchtitan.errors import JobError, UserError
from torchtitan.models.layers import Linear
from torchtitan.utils.log import logger

SEQ_LEN = 32


@pytest.fixture
def evaluate(capsys, monkeypatch):
    monkeypatch.setenv("NGPU", "1")
    monkeypatch.setattr(logger, "handlers", [logging.NullHandler()])

    def run_eval(folder, values):
        capsys.readouterr()
        assert eval_command.main([str(folder), "--json", *as_flags(values)]) == 0
        return json.loads(capsys.readouterr().out)

    return run_eval


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A folder with large random weights, the flags that evaluate it on a text, and transformers' figures."""
    folder, tokenizer = tmp_path_factory.mktemp("published"), tokenizers.byte_level()
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"intermediate_size": 37, "vocab_size": 401, "bos_token_id": 0, "eos_token_id": 0}
    model = Qwen2ForCausalLM(Qwen2Config(**sizes, initializer_range=0.3, tie_word_embeddings=True)).eval()
    model.save_pretrained(folder / "model")
    tokenizer.save(str(folder / "model/tokenizer.json"))
    text = tokenizers.TEXT[:1500]
    tokens = torch.tensor([0, *tokenizer.encode(text, add_special_tokens=False).ids])
    np.save(folder / "tokens.npy", tokens.numpy())
    assert (len(tokens) - 1) % SEQ_LEN, "the last sequence should be a short one"
    with torch.no_grad():
        pairs = zip(tokens[:-1].split(SEQ_LEN), tokens[1:].split(SEQ_LEN), strict=True)
        total = sum(F.cross_entropy(model(x[None]).logits[0], y, reduction="sum").item() for x, y in pairs)
    loss, bits = total / (len(tokens) - 1), total / math.log(2) / len(text.encode())
    expected = {
        "loss": pytest.approx(loss, rel=0, abs=1e-4),
        "perplexity": pytest.approx(math.exp(loss), rel=1e-4),
        "bits_per_byte": pytest.approx(bits, rel=0, abs=1e-4),
        "tokens": len(tokens) - 1,
    }
    values = {"validation.dataset_path": folder / "tokens.npy", "validation.seq_len": SEQ_LEN}
    return folder / "model", values | {"training.mixed_precision_param": "float32"}, expected


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finished run whose training data and tokenizer were deleted, its validation file, and its last validation."""
    folder, deleted = tmp_path_factory.mktemp("run"), tmp_path_factory.mktemp("deleted")
    tokenizers.byte_level().save(str(deleted / "tokenizer.json"))
    (deleted / "train.txt").write_text(tokenizers.TEXT[:3000])
    rows = (json.dumps({"text": tokenizers.TEXT[start : start + 40]}) for start in range(3000, 4000, 40))
    (folder / "held_out.jsonl").write_text("\n".join(rows))
    values = {"model.dim": 32, "model.n_layers": 2, "model.n_heads": 2, "model.tokenizer_path": deleted}
    values |= {"training.dataset_path": deleted / "train.txt", "training.seq_len": 24, "training.mask_documents": True}
    values |= {"training.steps": 3, "optimizer.lr": 0.03, "lr_scheduler.warmup_steps": 1, "checkpoint.enable": True}
    data = {"validation.dataset_path": folder / "held_out.jsonl"}
    values |= data | {"validation.enable": True, "job.dump_folder": folder / "dump"}
    with build_trainer(load_config(as_flags(values))) as trainer:
        *_, last = trainer.steps()
    shutil.rmtree(deleted)
    return folder / "dump/checkpoint/step-3", data, last.validation


def test_the_loss_equals_transformers(published, evaluate):
    folder, values, expected = published
    assert evaluate(folder, values) == expected


@pytest.mark.parametrize(
    "degree",
    [
        "data_parallel_shard",
        *(pytest.param(f"{kind}_parallel", marks=pytest.mark.full) for kind in ("tensor", "context", "pipeline")),
    ],
)
def test_two_ranks_give_the_same_and_print_only_the_result(published, tmp_path, degree):
    folder, values, expected = published
    flags = as_flags(values | {f"parallelism.{degree}_degree": 2, "training.global_batch_size": 8})
    ranks = []
    for rank in "01":
        (tmp_path / rank).mkdir()
        rank_variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        environment = {**os.environ, **rank_variables, "TORCHTITAN_LAUNCH_FOLDER": str(tmp_path)}
        ranks.append(
            _fork(probe.run_command, environment, ["eval", str(folder), "--json", *flags], tmp_path / rank, tmp_path)
        )
    job = Job(tmp_path, {}, ranks).wait()
    assert job.statuses == [0, 0], job.output
    assert "=2 on" in (tmp_path / "0/stderr").read_text()
    assert json.loads((tmp_path / "0/stdout").read_text() + (tmp_path / "1/stdout").read_text()) == expected


@pytest.mark.full
def test_ngpu_starts_the_ranks(published, tmp_path):
    folder, values, expected = published
    result = command("eval", folder, "--json", *as_flags(values), environment={"NGPU": "2"}, cwd=tmp_path)
    assert result.returncode == 0 and "FSDP=2 on" in result.stderr, result.stderr
    assert json.loads(result.stdout) == expected
    assert not list(tmp_path.iterdir())


def test_a_step_folder_is_evaluated_as_its_run_validated_it_and_is_not_modified(run, evaluate):
    step, data, logged = run

    def stamps():
        return {path: path.stat().st_mtime_ns for path in step.parents[1].rglob("*")}

    before = stamps()
    expected = {name: getattr(logged, name) for name in ("loss", "perplexity", "bits_per_byte", "tokens")}
    assert evaluate(step, data) == pytest.approx(expected, rel=1e-6)
    whole_file = {"job.config_file": step.parents[1] / "config.toml"}
    assert evaluate(step, whole_file) == pytest.approx(expected, rel=1e-6)
    for change in ({"training.mask_documents": False}, {"training.seq_len": 8}, {"model.rope_theta": 2.0}):
        assert evaluate(step, data | change)["loss"] != pytest.approx(logged.loss, rel=1e-6), change
    assert stamps() == before


def test_conversations_are_evaluated_on_their_answers_with_the_template_that_the_run_had(tmp_path, evaluate):
    turns = [{"role": "user", "content": "Q?"}, {"role": "assistant", "content": "A."}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns}))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    (tmp_path / "chat.jinja").write_text(template + "{% if add_generation_prompt %}assistant: {% endif %}")
    data = {"validation.dataset_path": tmp_path / "chats.jsonl"}
    values = {"model.dim": 16, "model.n_layers": 1, "model.n_heads": 1, "model.chat_template": tmp_path / "chat.jinja"}
    values |= {"training.dataset_path": tmp_path / "chats.jsonl", "training.seq_len": 32, "training.steps": 1}
    values |= data | {"validation.enable": True, "checkpoint.enable": True, "job.dump_folder": tmp_path}
    with build_trainer(load_config(as_flags(values))) as trainer:
        (record,) = trainer.steps()
    (tmp_path / "chat.jinja").unlink()
    result = evaluate(tmp_path / "checkpoint/step-1", data)
    assert (result["loss"], result["tokens"]) == (pytest.approx(record.validation.loss, rel=1e-6), len("A.") + 1)


def test_what_would_give_a_wrong_loss_is_refused(run, published, evaluate, tmp_path):
    step, data, _ = run
    ranks = tokenizers.write_rank_file(tmp_path / "ranks")
    corrupt = shutil.copytree(step, tmp_path / "corrupt")
    (corrupt / "__0_0.distcp").write_bytes((step / "__0_0.distcp").read_bytes()[::-1])
    for folder, values, cause in [
        (step, {}, "Name the data"),
        (step.parent, data, "Name one step"),
        (corrupt, data, "checksum"),
        (step, data | {"model.tie_embeddings": True}, "tie_embeddings was False"),
        (step, data | {"model.tokenizer_path": ranks}, "tokenizer"),
        (published[0], data | {"model.name": "llama3"}, "holds a qwen2"),
        (published[0], data | {"model.n_kv_heads": 4}, "n_kv_heads is 4, but 2"),
    ]:
        with pytest.raises(UserError, match=cause):
            evaluate(folder, values)


def test_running_out_of_memory_says_what_to_change(published, evaluate, monkeypatch):
    monkeypatch.setattr(Linear, "forward", lambda self, x: x.new_empty(2**48))
    with pytest.raises(JobError, match=r"(?s)Out of memory.*validation\.local_batch_size"):
        evaluate(*published[:2])
