"""Automatic rollback on real training: how close healthy runs come to triggering it, and what it does for one that
diverges. The text is tiny Shakespeare, whose speeches also serve as conversations.
"""

import argparse
import base64
import itertools
import json
import random
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.harness import ROOT, Lines, start_python, train

from torchtitan.config.schema import RollbackConfig
from torchtitan.optim.divergence import LossHistory

DEFAULTS = RollbackConfig()
ON = {"checkpoint.enable": True, "rollback.max_attempts": 3}
SHIPPED = ("debug_model", "shakespeare", "shakespeare_moe", "shakespeare_deepseek")
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
SMALL = {
    "model.dim": 64,
    "model.n_layers": 2,
    "model.ffn_hidden_dim": 176,
    "training.steps": 600,
    "validation.freq": 600,
    "checkpoint.interval": 25,
}
UNSTABLE = {"optimizer.lr": 0.3, "optimizer.beta2": 0.999, "training.max_norm": 0, "lr_scheduler.warmup_steps": 200}


def shipped(name: str, text: Path) -> dict[str, Any]:
    data = {} if name == "debug_model" else {"training.dataset_path": text}
    return {"job.config_file": ROOT / f"train_configs/{name}.toml", **data}


def report_closest_approach(name: str, lines: Lines) -> bool:
    """Feeds the logged losses to the detector. Returns whether the run stayed clear of a rollback."""
    steps = [line for line in lines if "loss" in line]
    if any(line["skipped_listed"] for line in steps):
        print(f"{name}: ROLLED BACK")
        return False
    history, rises, streaks = LossHistory(), [], []
    for line in steps:
        if history.baseline is not None:
            rises.append(line["loss"] - history.baseline)
        history.record(line["step"], line["loss"], DEFAULTS.margin)
        streaks.append(history.streak)
    lasting = max(min(rises[start : start + DEFAULTS.patience]) for start in range(len(rises) - DEFAULTS.patience + 1))
    print(
        f"{name}: {len(steps)} steps; over the baseline by at most {max(rises):+.2f} in one step, and {lasting:+.2f} "
        f"throughout {DEFAULTS.patience}; longest streak {max(streaks)}",
        flush=True,
    )
    return max(streaks) < DEFAULTS.patience


def write_conversations(text: Path, path: Path) -> None:
    """Each speech is the answer to the one before it."""
    speeches = [speech for speech in text.read_text().split("\n\n") if len(speech) < 100]
    rows = ({"prompt": prompt, "completion": answer} for prompt, answer in itertools.pairwise(speeches))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def changing_runs(text: Path, folder: Path) -> Iterator[tuple[str, Lines]]:
    """Pretrains for 300 steps. From there, one run changes to a mix with mostly unseen text, and one tunes for chat."""
    base = shipped("shakespeare", text) | ON | {"validation.enable": False, "validation.held_out_share": None}
    run = base | {"job.dump_folder": folder / "run", "lr_scheduler.total_steps": 2000}
    train(run | {"training.steps": 300})

    sources = f'[{{dataset_path = {json.dumps(str(text))}}}, {{dataset = "builtin", weight = 9}}]'
    mix = {"training.dataset": "builtin", "training.dataset_path": None, "training.sources": sources}
    lines = [line for line in train(run | mix | {"training.steps": 500}) if "loss" in line]
    print(f"The new mix takes the loss from {lines[299]['loss']:.2f} to {lines[300]['loss']:.2f}.")
    yield "change of mix", lines[300:]

    write_conversations(text, folder / "chats.jsonl")
    (folder / "template.jinja").write_text(TEMPLATE)
    chat = {"training.dataset_path": folder / "chats.jsonl", "model.chat_template": folder / "template.jinja"}
    chat |= {"checkpoint.initial_load_path": folder / "run/checkpoint/step-300"}
    chat |= {"training.steps": 300, "training.seq_len": 256, "training.local_batch_size": 2}
    yield "chat tuning", train(base | chat)


def corrupt_stream(text: Path, folder: Path) -> dict[str, Any]:
    """The speeches in order, with 36 steps' worth of base64 in place of text from about step 400 on."""
    content, generator = text.read_text(), random.Random(0)
    junk = "\n\n".join(base64.b64encode(generator.randbytes(96)).decode() for _ in range(215))
    documents = f"{content[:307_200]}\n\n{junk}\n\n{content[307_200:-100_000]}".split("\n\n")
    (folder / "stream.jsonl").write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))
    (folder / "held_out.txt").write_text(content[-100_000:])
    return {
        "training.dataset": "hf:json",
        "training.dataset_path": folder / "stream.jsonl",
        "training.stream_lanes": 1,
        "training.stream_shuffle_documents": 1,
        "validation.held_out_share": None,
        "validation.dataset_path": folder / "held_out.txt",
        "optimizer.lr": 0.01,
    }


def report_divergence(name: str, values: Mapping[str, Any], folder: Path) -> None:
    settings = {**values, "job.dump_folder": folder, "metrics.log_freq": 1}
    process = start_python("-m", "torchtitan", "train", *(f"--{key}={value}" for key, value in settings.items()))
    log = "".join(process.communicate())
    if not (folder / "metrics.jsonl").exists():
        sys.exit(log)
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    highest = max(line.get("loss") or 0 for line in lines if line["step"] > 100)
    result = "stopped" if process.returncode else f"validation loss {lines[-1]['validation_loss']:.3f}"
    print(f"{name}: {result} at step {lines[-1]['step']}; highest loss after step 100: {highest:.2f}", flush=True)
    for line in log.splitlines():
        if "has diverged" in line or "Rolling back" in line:
            print(f"    {line}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parts = ["shipped", "changes", "high-lr", "corrupt-data"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    text, stayed_clear = options.text.resolve(), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "shipped" in options.parts:
            stayed_clear += [report_closest_approach(each, train(shipped(each, text) | ON)) for each in SHIPPED]
        if "changes" in options.parts:
            stayed_clear += itertools.starmap(report_closest_approach, changing_runs(text, folder))
        for part, changes in {"high-lr": UNSTABLE, "corrupt-data": corrupt_stream(text, folder)}.items():
            if part in options.parts:
                values = shipped("shakespeare", text) | SMALL | changes
                report_divergence(f"{part}, without rollback", values, folder / f"{part}-without")
                report_divergence(f"{part}, with rollback", values | ON, folder / f"{part}-with")
    return 0 if all(stayed_clear) else 1
