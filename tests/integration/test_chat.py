"""Fine-tuning on conversations, compared with transformers' tokens and a plain loop over the unpacked examples."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import chat, reference
from tests.support.jobs import as_flags, command
from tests.support.scenarios import settings_of
from torchtitan.cli import export

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
SMALL = {
    "model.n_layers": 2,
    "model.vocab_size": 521,
    "training.steps": 1,
    "training.seq_len": 160,  # over one block of the CPU's attention
    "training.global_batch_size": 4,
    "training.local_batch_size": 4,
    "validation.enable": True,
}
PIPELINE = {"parallelism.pipeline_parallel_microbatch_size": 1}


def plain_loop(weights, examples):
    """The mean loss over the trained tokens, and its gradients."""
    weights, total = {name: weight.clone().requires_grad_() for name, weight in weights.items()}, 0
    for tokens, labels in examples:
        logits = reference.llama_logits(weights, torch.tensor([tokens]), n_heads=4)[0]
        total = total + F.cross_entropy(logits[:-1], torch.tensor(labels[1:]), reduction="sum")
    loss = total / sum(label >= 0 for _, labels in examples for label in labels)
    return loss.item(), dict(zip(weights, torch.autograd.grad(loss, [*weights.values()]), strict=True))


def unpacked(job, examples):
    """Which of transformers' examples the first step's rows hold. They must hold nothing else."""
    found = []
    for inputs, labels in zip(*(tensor.tolist() for tensor in job.batches[0]), strict=True):
        tokens, labels = [*inputs, labels[-1]], [-100, *labels]
        while any(label >= 0 for label in labels):
            found.append(
                next(each for each in examples if each[1] == labels[: len(each[1])] and starts(tokens, each[0]))
            )
            tokens, labels = tokens[len(found[-1][0]) :], labels[len(found[-1][0]) :]
        assert not any(tokens[:-1])
    return found


def starts(tokens, example):
    return tokens[: len(example)] == example or tokens == [*example[:-1], -100]


def check_against_plain_loop(job, folder, rows):
    theirs = AutoTokenizer.from_pretrained(folder)
    training, validation = ([each for row in part for each in chat.their_examples(theirs, row)] for part in rows)
    examples = unpacked(job, training)
    assert len(examples) > len(job.batches[0][0])
    loss, gradients = plain_loop(job.whole("initial"), examples)
    assert job.column("loss")[0] == pytest.approx(loss, rel=0, abs=1e-5)
    torch.testing.assert_close(job.whole("gradients"), gradients, rtol=0, atol=1e-6)
    (line,) = (json.loads(line) for line in (job.dump / "metrics.jsonl").read_text().splitlines() if "val" in line)
    assert line["validation_loss"] == pytest.approx(plain_loop(job.whole("weights"), validation)[0], rel=0, abs=1e-5)


def run_on(jobs, tmp_path, folder, scenario, extra=None):
    rows = chat.conversations(30), chat.conversations(5, seed=1)
    changes, ranks = settings_of(scenario)
    changes |= SMALL | (PIPELINE if "pp=" in scenario else {}) | {"model.tokenizer_path": folder}
    for section, part in zip(("training", "validation"), rows, strict=True):
        changes[f"{section}.dataset_path"] = chat.write_rows(tmp_path / f"{section}.jsonl", part)
    check_against_plain_loop(jobs.run(changes | (extra or {}), ranks), folder, rows)


STYLES, LAYOUTS = ("chatml", "llama3", "mistral"), ("tp=2", "cp=2", "pp=2")
QUICK = [("qwen3", "single"), *zip(STYLES, LAYOUTS, strict=True)]
WIDE = [(style, layout) for style in STYLES for layout in ("single", *LAYOUTS) if (style, layout) not in QUICK]
WIDE += [("chatml", "tp=2 whole-logits"), ("chatml", "cp=2 alltoall"), ("chatml", "single compile early")]


@pytest.mark.parametrize(
    ("style", "scenario"), [*QUICK, *(pytest.param(*case, marks=pytest.mark.full) for case in WIDE)]
)
def test_the_loss_is_that_of_a_plain_loop(jobs, tmp_path, style, scenario):
    run_on(jobs, tmp_path, chat.write_tokenizer(tmp_path / "tokenizer", style), scenario)


@pytest.mark.full
@pytest.mark.parametrize("scenario", ["single", *LAYOUTS])
def test_the_loss_with_smollm2s_own_template(jobs, tmp_path, scenario):
    run_on(jobs, tmp_path, f"{SMOLLM}-Instruct", scenario, {"model.vocab_size": 49_152})


def their_answer(folder, question):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(chat.talk(question), add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=20, do_sample=False)
    return tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :])


def our_answer(folder, question):
    return command("generate", folder, "--chat", "--prompt", question, "--temperature", 0).stdout


def test_the_checkpoint_carries_the_template(jobs, tmp_path):
    folder, template = chat.write_tokenizer(tmp_path / "tokenizer", "llama3"), tmp_path / "own.jinja"
    template.write_text(chat.CHATML)
    data = chat.write_rows(tmp_path / "a.jsonl", [chat.talk("up", "the value"), chat.talk("down", "is not")] * 4)
    changes = SMALL | {"validation.enable": None, "model.vocab_size": None, "training.seq_len": 64}
    changes |= {"model.tokenizer_path": folder, "model.chat_template": template, "training.dataset_path": data}
    changes |= {"optimizer.lr": 1e-2, "checkpoint.enable": True, "job.sample_tokens": 0}
    first = jobs.run(changes | {"training.steps": 3})
    template.unlink()
    shutil.rmtree(folder)
    resumed = jobs.run(changes | {"training.steps": 40, "job.dump_folder": first.dump})
    assert len(resumed.column("loss")) == 37 and "--chat" in resumed.output
    step = first.dump / "checkpoint/step-40"
    export.main([str(step), str(tmp_path / "out")])
    assert their_answer(tmp_path / "out", "up") == "the value<|im_end|>"
    assert our_answer(step, "down") == our_answer(tmp_path / "out", "down") == "is not\n"
    scored = json.loads(command("eval", step, "--json", "--validation.dataset_path", data).stdout)
    theirs = AutoTokenizer.from_pretrained(tmp_path / "out")
    examples = [
        each
        for line in data.read_text().splitlines()
        for each in chat.their_examples(theirs, json.loads(line)["messages"])
    ]
    assert scored["loss"] == pytest.approx(plain_loop(resumed.whole("weights"), examples)[0], rel=0, abs=1e-5)
    assert scored["tokens"] == sum(label >= 0 for _, labels in examples for label in labels)


@pytest.mark.full
def test_smollm2_learns_to_answer_in_a_form(tmp_path):
    def row(word):
        return chat.talk(f"Name {word}.", f"Behold: {word}!")

    words = "cats rain bread music iron salt trains maps snow glass tea bees wool ships clay moss".split()  # noqa: SIM905
    (tmp_path / "chatml.jinja").write_text(chat.CHATML)
    values = {
        **{"model.flavor": "auto", "model.hf_assets_path": SMOLLM, "checkpoint.initial_load_in_hf": True},
        **{"model.chat_template": tmp_path / "chatml.jinja", "job.dump_folder": tmp_path / "run"},
        "training.dataset_path": chat.write_rows(tmp_path / "a.jsonl", map(row, words)),
        **{"training.seq_len": 48, "training.local_batch_size": 2, "training.steps": 20},
        **{"optimizer.lr": 5e-4, "lr_scheduler.warmup_steps": 2},
        **{"checkpoint.enable": True, "checkpoint.last_save_model_only": True},
    }
    result = command("train", *as_flags(values), timeout=800)
    assert result.returncode == 0, result.stdout + result.stderr
    export.main([str(tmp_path / "run/checkpoint/step-20"), str(tmp_path / "out")])
    assert their_answer(tmp_path / "out", "Name horses.") == "Behold: horses!<|im_end|>"
    assert our_answer(tmp_path / "out", "Name horses.") == "Behold: horses!\n"
