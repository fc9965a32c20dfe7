"""What the benchmarks share: running the real trainer in a process of its own, and reporting ratios."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).parents[2]


def run_python(*arguments: object, **environment: str) -> str:
    variables = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    result = subprocess.run([sys.executable, *map(str, arguments)], env=variables, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    return result.stdout


def train(values: Mapping[str, Any], ranks: int = 1, **environment: str) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl. Unless the values name data, the tokens are random."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"job.dump_folder": folder, "metrics.log_freq": 1, **values}
        if "model.vocab_size" in values and "training.dataset_path" not in values:
            settings["training.dataset_path"] = tokens = Path(folder, "tokens.npy")
            np.save(tokens, np.random.default_rng(0).integers(values["model.vocab_size"], size=1 << 20, dtype="u4"))
        flags = [f"--{name}={value}" for name, value in settings.items()]
        run_python("-m", "torchtitan", "launch", *flags, NGPU=str(ranks), **environment)
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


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
