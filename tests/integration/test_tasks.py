"""Tasks of lm-evaluation-harness, against the harness's own model on an export, and across layouts."""

import json
import math
import pickle
import random
import signal
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch

from tests.support import tokenizers
from tests.support.jobs import ROOT, SMALL, as_flags, read_metrics
from tests.support.scenarios import SCHEDULES, full, full_rows, settings_of
from tests.support.tasks import MULTIPLE_CHOICE, write_task, write_tasks
from torchtitan import build_trainer, load_config
from torchtitan.cli import eval as eval_command
from torchtitan.cli import export as export_command
from torchtitan.errors import UserError
from torchtitan.models.head import OutputHead
from torchtitan.models.token_scores import TokenScores
from torchtitan.tasks import scorer
from torchtitan.tasks.scorer import TaskScorer

TINY = {key: value for key, value in SMALL.items() if key != "model.vocab_size"} | {"job.sample_tokens": 0}
TINY |= {"model.n_layers": 2, "training.steps": 2, "training.global_batch_size": 8, "training.local_batch_size": 8}
EXPERTS = {"model.name": "qwen3_moe", "model.n_experts": 4, "model.n_active_experts": 2, "model.expert_hidden_dim": 16}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


@pytest.fixture
def trainer_with(tasks, tmp_path):
    def build(changes=None):
        values = TINY | tasks | {"job.dump_folder": tmp_path / "dump"} | (changes or {})
        return build_trainer(load_config(as_flags({key: value for key, value in values.items() if value is not None})))

    return build


@pytest.fixture
def evaluate(capsys, monkeypatch):
    monkeypatch.setenv("NGPU", "1")
    monkeypatch.setattr(eval_command, "log_to_console", lambda **_: None)

    def run_eval(folder, values):
        capsys.readouterr()
        assert eval_command.main([str(folder), "--json", *as_flags(values)]) == 0
        return json.loads(capsys.readouterr().out)

    return run_eval


# Against the harness's own model


@pytest.fixture
def responses(monkeypatch):
    """By task, the arguments of each request and the response, in the harness's latest evaluation."""
    from lm_eval.api.task import ConfigurableTask

    seen, apply_filters = {}, ConfigurableTask.apply_filters

    def record(task):
        seen[task.task_name] = [(instance.args, *instance.resps) for instance in task.instances]
        return apply_filters(task)

    monkeypatch.setattr(ConfigurableTask, "apply_filters", record)
    return seen


def assert_equal_to_lm_eval(scores, responses, model, values, max_length):
    """`responses` must hold ours. This is what `lm_eval --model hf` calls."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    ours = dict(responses)
    results = simple_evaluate(
        "hf",
        {"pretrained": str(model), "max_length": max_length, "dtype": "float32"},
        values["validation.tasks"],
        num_fewshot=values.get("validation.task_fewshot"),
        limit=values.get("validation.task_limit"),
        batch_size=16,
        device="cpu",
        bootstrap_iters=0,
        task_manager=TaskManager(include_path=values["validation.tasks_path"], include_defaults=False),
    )["results"]
    assert ours.keys() == responses.keys() and all(ours[task] is not responses[task] for task in ours)
    for task in ours:
        for (arguments, response), (their_arguments, theirs) in zip(ours[task], responses[task], strict=True):
            assert arguments == their_arguments
            assert response == pytest.approx(theirs, rel=1e-5, abs=1e-4), arguments
    metrics = ((task, *key.split(","), value) for task in results for key, value in results[task].items() if "," in key)
    expected = {f"tasks/{task}/{name}": value for task, name, _, value in metrics if "stderr" not in name}
    assert scores == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("tokenizer", "max_length", "changes"),
    [
        ("bytes", 24, {}),
        ("byte_level", 100, {"validation.task_fewshot": 2, "validation.task_limit": 8, "model.tie_embeddings": True}),
        *full_rows(("sentencepiece_style", 40, {"validation.task_fewshot": 1}), ("bytes", 200, EXPERTS)),
    ],
)
def test_scores_equal_lm_evals_on_the_export(
    trainer_with, tasks, responses, evaluate, logged, tmp_path, tokenizer, max_length, changes
):
    values = {"training.steps": 12, "optimizer.lr": 0.01, "validation.task_freq": 5, "checkpoint.enable": True}
    values |= {"validation.seq_len": max_length}
    if tokenizer != "bytes":
        getattr(tokenizers, tokenizer)().save(str(tmp_path / "tokenizer.json"))
        values["model.tokenizer_path"] = tmp_path / "tokenizer.json"
    with trainer_with(values | changes) as trainer:
        *_, last = trainer.steps()
    scores = last.validation.metrics
    lines = read_metrics(tmp_path / "dump", "tasks/quiz/acc")
    assert [line["step"] for line in lines] == [5, 10, 12] and lines[-1] == {"step": 12, **scores}
    assert ("warning: Task quiz" in logged()) == (max_length < 200), "some contexts should be truncated"
    if max_length == 24:
        assert {is_greedy for _, (_, is_greedy) in responses["letters"]} == {False, True}

    step = tmp_path / "dump/checkpoint/step-12"
    assert export_command.main([str(step), str(tmp_path / "export"), "--dtype", "float32"]) == 0
    assert_equal_to_lm_eval(scores, responses, tmp_path / "export", tasks | changes, max_length)

    flags = tasks | {key: value for key, value in changes.items() if key.startswith("validation.")}
    flags["training.mixed_precision_param"] = "float32"
    assert evaluate(step, flags) == pytest.approx(scores, rel=1e-4)
    flags |= {"validation.seq_len": max_length, "validation.dataset": "builtin", "validation.steps": 1}
    with_data = evaluate(tmp_path / "export", flags)
    assert with_data.keys() - scores.keys() == {"loss", "perplexity", "bits_per_byte", "tokens"}
    assert {name: with_data[name] for name in scores} == pytest.approx(scores, rel=1e-4)


@pytest.mark.full
def test_a_published_model_scores_as_in_lm_eval(tasks, responses, evaluate):
    from huggingface_hub import snapshot_download

    try:
        model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    values = tasks | {"validation.task_limit": 4, "validation.task_fewshot": 2}
    scores = evaluate(model, values | {"validation.seq_len": 24, "training.mixed_precision_param": "float32"})
    assert_equal_to_lm_eval(scores, responses, model, values, 24)


def test_the_head_scores_transformed_logits_in_float32():
    torch.manual_seed(0)
    head, hidden = OutputHead(16, 50), torch.randn(1, 4, 16).bfloat16()
    head.weight.data = torch.randn(50, 16).bfloat16()
    head.transform, head.chunk_tokens = lambda logits: 3 * (logits / 3).tanh(), 2
    expected = head.transform(hidden[0].float() @ head.weight.float().T).log_softmax(-1)[[0, 2, 3]]
    targets = torch.stack([expected.argmax(-1), expected.argmin(-1)], dim=1)
    head.scores = TokenScores(targets)
    with torch.no_grad():
        head(hidden, torch.tensor([[0, -100, 1, 2]]))
    torch.testing.assert_close(head.scores.values[0], expected.gather(1, targets).detach())
    assert head.scores.values[1].tolist() == [[0, 1]] * 3


# Training is unchanged


def test_scoring_changes_no_bit_of_training_and_prints_nothing(trainer_with, capfd):
    sparse = {"model.name": "deepseek_v3", "model.n_kv_heads": 4, "training.steps": 4, "validation.task_freq": 1}

    def train(changes):
        random.seed(1), np.random.seed(1)
        with trainer_with(sparse | changes) as trainer:
            records = [(record.loss, record.grad_norm, record.metrics) for record in trainer.steps()]
            random_states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
            (model,) = trainer.executor.parts
            return records, random_states, dict(model.named_buffers()) | model.state_dict()

    *plain, plain_tensors = train({"validation.tasks": None})
    capfd.readouterr()
    *scored, scored_tensors = train({})
    assert capfd.readouterr() == ("", "")
    assert scored == plain
    assert any("bias" in name and tensor.any() for name, tensor in plain_tensors.items())
    torch.testing.assert_close(scored_tensors, plain_tensors, rtol=0, atol=0)


# Layouts


def save_answers(folder):
    """Makes rank 0 append each scoring's answers to a file."""
    answers = TaskScorer.answers

    def saving(self, executor):
        result = answers(self, executor)
        if self.world.rank == 0:
            with (folder / "answers").open("ab") as file:
                pickle.dump(result, file)
        return result

    TaskScorer.answers = saving


@pytest.fixture(scope="module")
def for_jobs(tasks, tmp_path_factory):
    """The settings of a job that scores after each of its steps."""
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    tokenizers.byte_level(259).save(str(path))
    values = {"model.tokenizer_path": path, "training.steps": 2, "validation.task_freq": 1, "job.sample_tokens": 0}
    # A small learning rate keeps the layouts' rounding errors out of the weights.
    return tasks | values | {"optimizer.lr": 1e-6, "validation.local_batch_size": 7, "validation.seq_len": 48}


TWO_RANKS = ["fsdp=2 ep=2", "tp=2"]
MORE_LAYOUTS = [
    [
        *(f"pp=2 {schedule}" for schedule in SCHEDULES),
        "ddp=2",
        "tp=2 whole-logits",
        "cp=2",
        "cp=2 alltoall",
        "cp=2 ptrr masked",
        "fsdp=2 offload ac",
    ],
    ["fsdp=2 compile", "tp=2 compile", "pp=2 1F1B compile"],
    ["pp=2 1F1B fsdp=2 ep=2", "tp=2 cp=2 ep=4", "pp=2 DualPipeV tp=2", "ddp=2 fsdp=2 early"],
]


@pytest.mark.parametrize("scenarios", [TWO_RANKS, *full(*MORE_LAYOUTS)], ids=lambda words: ", ".join(words))
def test_every_layout_gives_the_same_answers_and_trains_as_without(jobs, for_jobs, tmp_path, scenarios):
    values = jobs.values(for_jobs | EXPERTS | {"model.n_layers": 4, "training.local_batch_size": 6})
    with build_trainer(load_config(as_flags(values))) as trainer:
        expected = [trainer.tasks.answers(trainer.executor) for _ in trainer.steps()]

    legs = []
    for index, scenario in enumerate(scenarios):
        settings, ranks = settings_of(scenario)
        legs.append(settings | {"job.dump_folder": tmp_path / f"{index}-scored"})
        legs.append(settings | {"job.dump_folder": tmp_path / f"{index}-plain", "validation.tasks": []})
    jobs.run(values, ranks, prepare=partial(save_answers, tmp_path), legs=legs)
    with (tmp_path / "answers").open("rb") as file:
        for index, scenario in enumerate(scenarios):
            for answers in expected:
                np.testing.assert_allclose(pickle.load(file), answers, rtol=1e-5, atol=1e-4, err_msg=scenario)
            scored, plain = (read_metrics(tmp_path / f"{index}-{name}")[-1] for name in ("scored", "plain"))
            assert (scored["loss"], scored["grad_norm"]) == (plain["loss"], plain["grad_norm"]), scenario


@pytest.mark.parametrize("changes", full({}, {"training.enable_cpu_offload": True, "model.sliding_window": 8}))
def test_a_gpu_scores_as_the_cpu(cpu_jobs, cuda_jobs, for_jobs, changes):
    expected, lines = (
        read_metrics(each.run(for_jobs | changes).dump, "tasks/quiz/acc") for each in (cpu_jobs, cuda_jobs)
    )
    assert len(lines) == 2 and lines[-1] == pytest.approx(expected[-1], rel=1e-3)


# Failures


def test_a_scoring_that_was_killed_runs_once_at_the_restart(trainer_with, tmp_path, monkeypatch):
    values = {"checkpoint.enable": True, "checkpoint.interval": 3, "training.steps": 4, "validation.task_freq": 3}
    values |= {"validation.enable": True, "validation.freq": 2, "validation.steps": 1, "validation.tasks": ["pages"]}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), trainer_with(values) as trainer:
        patch.setattr(TaskScorer, "run", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        trainer.run()
    for _ in range(2):
        with trainer_with(values) as trainer:
            trainer.run()
        assert [line["step"] for line in read_metrics(tmp_path / "dump", "tasks/pages/bits_per_byte")] == [3, 4]
        assert [line["step"] for line in read_metrics(tmp_path / "dump", "validation_loss")] == [2, 4]


def fail_slowly():
    def load():
        time.sleep(3)
        raise UserError("rank 0 gave up")

    scorer._harness_class = load


def test_ranks_wait_past_their_timeout_for_the_tasks_and_share_the_failure(jobs, for_jobs):
    values = for_jobs | {"comm.file_timeout_seconds": 2, "training.local_batch_size": 12}
    job = jobs.run(values, ranks=2, prepare=fail_slowly, status=2)
    assert "rank 0 gave up" in job.output and "did not answer" not in job.output


def test_a_perplexity_that_overflows_is_infinite(trainer_with, tmp_path):
    rolling = {"output_type": "loglikelihood_rolling", "doc_to_target": "{{text}}"}
    write_task(tmp_path, "one_word", [{"text": "x" * 300}], **rolling)
    with trainer_with({"validation.tasks": ["one_word"], "validation.tasks_path": tmp_path}) as trainer:
        scores = trainer.tasks.run(trainer.executor)
    assert scores["tasks/one_word/word_perplexity"] == math.inf and scores["tasks/one_word/bits_per_byte"] < math.inf


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_type": "generate_until"}, "mine generates text"),
        ({"output_type": None}, "mine generates text"),
        ({"doc_to_text": "{{missing}}"}, "mine cannot be loaded: .*missing"),
        ({"dataset_kwargs": {"data_files": "/missing.jsonl"}}, "mine cannot be loaded: .*missing.jsonl"),
        ({"include": "missing.yaml"}, "mine.yaml cannot be read"),
        ({"doc_to_choice": ["a", "b" * 30]}, "mine cannot be scored: .* has 31 tokens. Raise validation.seq_len"),
        ({"metric_list": [{"metric": "acc", "aggregation": "bleu"}]}, "mine cannot be scored"),
    ],
)
def test_a_bad_task_is_refused_at_the_start(trainer_with, tmp_path, options, message):
    write_task(tmp_path, "mine", [{"text": "Q", "choices": ["a", "b"], "label": 0}])
    task = json.loads((tmp_path / "mine.yaml").read_text()) | MULTIPLE_CHOICE | options
    (tmp_path / "mine.yaml").write_text(json.dumps({key: value for key, value in task.items() if value is not None}))
    with (
        pytest.raises(UserError, match=message),
        trainer_with({"validation.tasks": ["mine"], "validation.tasks_path": tmp_path}),
    ):
        pass


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"validation.tasks_path": ROOT / "missing"}, "missing is not a folder with .yaml files"),
        ({"validation.tasks": ["quiz", "letters"]}, "both quiz and letters hold the task letters"),
        *full_rows(
            ({"validation.tasks": ["helaswag", "gsm8k"]}, r"(?s)'helaswag'. Did you mean hellaswag.*gsm8k generates")
        ),
    ],
)
def test_bad_names_are_refused_at_the_start(trainer_with, changes, message):
    with pytest.raises(UserError, match=message), trainer_with(changes):
        pass


def test_a_task_with_no_data_is_refused_with_a_hint(trainer_with, tmp_path):
    write_task(tmp_path, "mine", [], **MULTIPLE_CHOICE)
    with (
        pytest.raises(UserError, match="is its data empty"),
        trainer_with({"validation.tasks": ["mine"], "validation.tasks_path": tmp_path}),
    ):
        pass


def test_tasks_need_the_extra_and_a_tokenizer(trainer_with, jobs, monkeypatch):
    with pytest.raises(UserError, match="needs a tokenizer"), trainer_with({"training.dataset_path": jobs.tokens}):
        pass
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(UserError, match=r'pip install ".\[tasks\]"'), trainer_with():
        pass
