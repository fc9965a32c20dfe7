"""The peak memory of `torchtitan prepare` on one long conversation, and its CPU time against another checkout."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import ROOT, judge

USUAL_MESSAGES = 100  # of 100 words each
WORDS = "the mill by a river turns slowly while one two boats wait under old stone bridge".split()  # noqa: SIM905
_TURN = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}:THINKING{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
# Under the second, as under Qwen3's, each answer is an example of its own, which repeats the conversation before it.
TEMPLATES = {
    "one example": _TURN.replace("THINKING", ""),
    "an example for each answer": _TURN.replace("THINKING", "{{ '<think>' if loop.last and m.role == 'assistant' }}"),
}


class Usage(NamedTuple):
    cpu_seconds: float
    peak_mib: float


def conversation(generator: random.Random, messages: int, *, with_tools: bool = False) -> dict[str, Any]:
    def text(words: int) -> str:
        return " ".join(generator.choices(WORDS, k=words))

    turns: list[Any] = [{"role": ("user", "assistant")[index % 2], "content": text(100)} for index in range(messages)]
    if not with_tools:
        return {"messages": turns}
    call = {"type": "function", "function": {"name": "look_up", "arguments": {"query": text(5), "limit": 3}}}
    turns[1]["tool_calls"] = [call]
    turns[2]["role"] = "tool"
    return {
        "messages": turns,
        "tools": [{"type": "function", "function": {"name": "look_up", "description": text(30)}}],
    }


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def prepare(checkout: Path, data: Path, template: str, tokenizer: str | None) -> Usage:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "chat.jinja").write_text(template)
        flags = [f"--training.dataset_path={data}", f"--training.data_cache_path={folder}"]
        flags += ["--model.chat_template=chat.jinja", *([f"--model.tokenizer_path={tokenizer}"] if tokenizer else [])]
        line = [sys.executable, "-m", "torchtitan", "prepare", "--training.seq_len=8192", *flags]
        with Path(folder, "log").open("w") as log:
            job = subprocess.Popen(
                line, cwd=folder, env=os.environ | {"PYTHONPATH": str(checkout)}, stdout=log, stderr=log
            )
            _, status, usage = os.wait4(job.pid, 0)
        if status:
            sys.exit(Path(folder, "log").read_text())
    return Usage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def judge_memory(folder: Path, name: str, tokenizer: str | None) -> bool:
    """The second half of a conversation costs as much as the first if memory is linear, and 3 times if it is quadratic.

    The usual size is not judged, because it adds less than the memory that start-up leaves free for reuse.
    """
    generator = random.Random(0)
    peaks = {}
    for messages in (2, USUAL_MESSAGES, 5 * USUAL_MESSAGES, 10 * USUAL_MESSAGES):
        # The short conversation is there so that one fits into a sequence.
        data = write_rows(folder / "long.jsonl", [conversation(generator, 2), conversation(generator, messages)])
        peaks[messages] = prepare(ROOT, data, TEMPLATES[name], tokenizer).peak_mib
    print(f"{name}: " + ", ".join(f"{peak:.0f} MiB for {messages:,} messages" for messages, peak in peaks.items()))
    least, _, half, whole = peaks.values()
    return judge(
        f"{name}: memory for the second half, over the first's", [(whole - half) / (half - least)], at_most=1.5
    )


def judge_time(folder: Path, other: Path, rows: int, repeats: int, tokenizer: str | None) -> list[bool]:
    generator = random.Random(0)
    workloads = {
        "2 messages": ("one example", [conversation(generator, 2) for _ in range(rows)]),
        "8 messages": ("one example", [conversation(generator, 8) for _ in range(rows // 4)]),
        "8 messages, an example for each answer": (
            "an example for each answer",
            [conversation(generator, 8) for _ in range(rows // 8)],
        ),
        "4 messages with tools": (
            "one example",
            [conversation(generator, 4, with_tools=True) for _ in range(rows // 2)],
        ),
    }
    verdicts = []
    for name, (template, conversations) in workloads.items():
        data = write_rows(folder / "many.jsonl", conversations)
        ratios = []
        for _ in range(repeats):
            ours, theirs = (prepare(checkout, data, TEMPLATES[template], tokenizer) for checkout in (ROOT, other))
            ratios.append(ours.cpu_seconds / theirs.cpu_seconds)
        print(f"{name}: {ours.cpu_seconds:.1f} CPU seconds, against {theirs.cpu_seconds:.1f}")
        verdicts.append(judge(f"{name}: CPU time, over the other checkout's", ratios, at_most=1))
    return verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="another checkout; with it, time is measured instead of memory")
    parser.add_argument("--tokenizer", help="a tokenizer's folder, by its absolute path. Unset: plain bytes")
    parser.add_argument("--rows", type=int, default=6000, help="conversations of 2 messages; fewer of the longer ones")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.against:
            other = options.against.resolve()
            verdicts = judge_time(Path(folder), other, options.rows, options.repeats, options.tokenizer)
        else:
            verdicts = [judge_memory(Path(folder), name, options.tokenizer) for name in TEMPLATES]
    return 0 if all(verdicts) else 1
