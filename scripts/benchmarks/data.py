"""What checking the cache costs and, given a text, how fast `torchtitan prepare` tokenizes and the loader serves."""

import argparse
import itertools
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import ROOT, judge, train

from torchtitan.config.layout import resolve_layout
from torchtitan.config.manager import load_config
from torchtitan.distributed.ranks import usable_cores
from torchtitan.run import Run
from torchtitan.tokenizers.hugging_face import HuggingFaceTokenizer
from torchtitan.tokenizers.loading import find_tokenizer

DOCUMENT_CHARACTERS = 4000


class Figures(NamedTuple):
    against_tokenizer: float
    peak_mib: float
    served: float  # millions of tokens/s


def documents(text: str, megabytes: int) -> Iterator[str]:
    pieces = [text[start : start + DOCUMENT_CHARACTERS] for start in range(0, len(text), DOCUMENT_CHARACTERS)]
    return itertools.islice(itertools.cycle(pieces), megabytes * 10**6 // DOCUMENT_CHARACTERS)


def own_rate(location: str, text: str, megabytes: int) -> float:
    """MB/s of the library's batch call on all cores, from memory, keeping nothing."""
    tokenizer, texts = find_tokenizer(location, "--tokenizer"), list(documents(text, megabytes))
    started = time.perf_counter()
    for start in range(0, len(texts), 1000):
        if isinstance(tokenizer, HuggingFaceTokenizer):
            tokenizer.backend.encode_batch_fast(texts[start : start + 1000], add_special_tokens=False)
        else:
            tokenizer.encoding.encode_ordinary_batch(texts[start : start + 1000], num_threads=usable_cores())
    return megabytes / (time.perf_counter() - started)


def prepare(flags: list[str]) -> tuple[float, float]:
    """Seconds of tokenizing, and peak MiB."""
    # Through a small parent: a child's peak starts from its parent's, and ours holds the texts.
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    line = [sys.executable, "-c", script, sys.executable, "-m", "torchtitan", "prepare", *flags]
    output = subprocess.check_output(line, text=True, env={**os.environ, "PYTHONPATH": str(ROOT)})
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return float(re.findall(r"Ready after ([0-9.]+) s", output)[0]), int(output.split()[-1]) / unit


def loader_rate(flags: list[str]) -> float:
    import torch

    from torchtitan.data.loader import Loader

    config = load_config([*flags, "--training.seq_len=2048"])
    layout, sources = resolve_layout(config, 1), Run(config).open_data(8).sources
    loader = Loader(sources, [1], layout, 0, torch.device("cpu"), config.training.dataloader)
    started = time.perf_counter()
    return sum(loader.next_batch().inputs.numel() for _ in range(2000)) / (time.perf_counter() - started)


def checking_percent() -> float:
    """Reading and checking a step's sequences, against that step. The default model has short steps."""
    config = load_config([])
    rows, seq_len = config.training.local_batch_size, config.training.seq_len
    corpus = Run(config).open_data(rows).sources[0].corpus
    indices = random.Random(0).choices(range(len(corpus) // seq_len), k=500 * rows)
    started = time.perf_counter()
    for index in indices:
        corpus.row(index, seq_len)
    reading = (time.perf_counter() - started) / 500
    lines = train({"training.steps": 6}, OMP_NUM_THREADS="1")  # one thread, as reading has
    step = statistics.median(rows * seq_len / line["tokens_per_second"] for line in lines[2:])
    print(f"reading and checking {rows} sequences: {reading * 1e3:.2f} ms of a step's {step * 1e3:.0f}", flush=True)
    return 100 * reading / step


def measure(text: str, tokenizer: str, suffix: str, megabytes: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"data{suffix}")
        with path.open("w") as file:
            for document in documents(text, megabytes):
                file.write(document if suffix == ".txt" else json.dumps({"text": document}) + "\n")
        flags = [f"--training.dataset_path={path}", f"--training.data_cache_path={folder}"]
        flags.append(f"--model.tokenizer_path={tokenizer}")
        # The tokenizer alone runs before and after, as a shared machine's speed drifts.
        before, (seconds, peak), after = own_rate(tokenizer, text, 20), prepare(flags), own_rate(tokenizer, text, 20)
        rate, alone = megabytes / seconds, (before + after) / 2
        print(f"{megabytes} MB {suffix}: {rate:.1f} MB/s against {alone:.1f}, {peak:.0f} MiB", flush=True)
        return Figures(rate / alone, peak, loader_rate(flags) / 1e6)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", help="a text file, which is repeated up to each size")
    parser.add_argument("--tokenizer", help="as model.tokenizer_path")
    parser.add_argument("--megabytes", type=int, nargs=2, default=[50, 500])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if bool(options.text) != bool(options.tokenizer):
        parser.error("a text and --tokenizer go together")
    shares = [checking_percent() for _ in range(options.rounds)]
    verdicts = [judge("reading and checking the cache, in percent of a step", shares, at_most=3)]
    text = options.text.read_text() if options.text else ""
    for suffix in (".jsonl", ".txt") if text else ():
        rounds = [
            [measure(text, options.tokenizer, suffix, size) for size in options.megabytes]
            for _ in range(options.rounds)
        ]
        for size, column in zip(options.megabytes, zip(*rounds, strict=True), strict=True):
            ratios = [figures.against_tokenizer for figures in column]
            verdicts.append(judge(f"{suffix}, {size} MB: rate against the tokenizer's own", ratios, at_least=0.8))
        slowdowns = [small.against_tokenizer / large.against_tokenizer for small, large in rounds]
        growths = [large.peak_mib / small.peak_mib for small, large in rounds]
        verdicts += [
            judge(f"{suffix}: time for each MB beside the tokenizer's, large against small", slowdowns, at_most=1.2),
            judge(f"{suffix}: peak memory, large against small", growths, at_most=1.2),
            judge(f"{suffix}: millions of tokens/s from the loader", [large.served for _, large in rounds], at_least=5),
        ]
    return 0 if all(verdicts) else 1
