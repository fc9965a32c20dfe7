"""What the benchmarks share: running the real trainer in a process of its own, and reporting ratios."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any, NamedTuple

import numpy as np

ROOT = Path(__file__).parents[2]
WORKERS = Path(__file__).with_name("workers")  # the scripts that run in processes of their own
Lines = list[dict[str, Any]]
# What run_train.sh and the trainer's entry point set. The peers get it too.
ALLOCATOR = (
    {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    if shutil.which("nvidia-smi")
    else {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
)


def start_python(*arguments: object, stderr: int = PIPE, **environment: str) -> subprocess.Popen[str]:
    variables = {**ALLOCATOR, **os.environ, "PYTHONPATH": str(ROOT), **environment}
    line = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(line, env=variables, stdin=PIPE, stdout=PIPE, stderr=stderr, text=True)


def run_python(*arguments: object, **environment: str) -> str:
    process = start_python(*arguments, **environment)
    output, errors = process.communicate()
    if process.returncode:
        sys.exit(output + errors)
    return output


@contextmanager
def job_settings(values: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Adds a folder for the outputs and, unless the values name data, random tokens."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"job.dump_folder": folder, "metrics.log_freq": 1, **values}
        if "model.vocab_size" in values and "training.dataset_path" not in values:
            settings["training.dataset_path"] = tokens = f"{folder}/tokens.npy"
            np.save(tokens, np.random.default_rng(0).integers(values["model.vocab_size"], size=1 << 20, dtype="u4"))
        yield settings


def train(values: Mapping[str, Any], ranks: int = 1, **environment: str) -> Lines:
    """The lines of metrics.jsonl."""
    with job_settings(values) as settings:
        flags = [f"--{name}={value}" for name, value in settings.items()]
        run_python("-m", "torchtitan", "launch", *flags, NGPU=str(ranks), **environment)
        metrics = Path(settings["job.dump_folder"], "metrics.jsonl")
        return [json.loads(line) for line in metrics.read_text().splitlines()]


class Contender(NamedTuple):
    script: str
    values: Mapping[str, Any]
    variant: object  # ours: the number of ranks; the peer: eager, compiled or chat
    checkout: Path = ROOT


def take_turns(contenders: Mapping[str, Contender], steps: int, **environment: str) -> dict[str, Lines]:
    """Each contender takes one step while the others wait, so a machine's drift falls on all alike."""
    with ExitStack() as stack:
        processes = []
        for script, values, variant, checkout in contenders.values():
            settings = stack.enter_context(job_settings({**values, "training.steps": steps}))
            line = (WORKERS / script, json.dumps(settings), variant)
            process = start_python(*line, stderr=STDOUT, PYTHONPATH=str(checkout), **environment)
            processes.append(stack.enter_context(process))
        turns = [[_one_step(process) for process in processes] for _ in range(steps)]
    return {name: [turn[index] for turn in turns] for index, name in enumerate(contenders)}


def _one_step(contender: subprocess.Popen[str]) -> dict[str, Any]:
    print(file=contender.stdin, flush=True)
    said = ""
    for line in contender.stdout:
        if line.startswith("{"):
            return json.loads(line)
        said += line
    sys.exit(said)


def steady(lines: Sequence[Mapping[str, Any]], warmup: int = 2) -> dict[str, float]:
    """The median speed after the warm-up, and the peak memory of the whole run."""
    speed = statistics.median(line["tokens_per_second"] for line in lines[warmup:])
    return {"tokens_per_second": speed, "peak_memory_gib": lines[-1]["peak_memory_gib"]}


def spread(values: Sequence[float], digits: int = 2) -> str:
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def judge(what: str, values: Sequence[float], *, at_least: float = 0, at_most: float = float("inf")) -> bool:
    holds = at_least <= statistics.median(values) <= at_most
    target = f"at least {at_least:g}" if at_least else f"at most {at_most:g}"
    print(f"{what}: {spread(values)}; target {target}: {'met' if holds else 'MISSED'}")
    return holds
