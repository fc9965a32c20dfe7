"""How long the CPU workload waits for token files in a bucket, with default settings and a delay on each request."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from benchmarks.harness import ROOT, Contender, Lines, judge, take_turns
from benchmarks.workloads import CPU

from torchtitan.utils.remote import Url

sys.path.append(str(ROOT))  # for the tests' S3 server and proxy, and their writer of Megatron's format
from tests.support import s3, token_files

SHARDS = 4
DOCUMENTS = 10_000  # in each shard. Their index is too large for one request
MEAN_DOCUMENT_TOKENS = 100


def write_shards(folder: Path, bucket: Url) -> None:
    generator = np.random.default_rng(0)
    for number in range(SHARDS):
        lengths = generator.geometric(1 / MEAN_DOCUMENT_TOKENS, DOCUMENTS)
        documents = [generator.integers(CPU["model.vocab_size"], size=length).tolist() for length in lengths]
        token_files.megatron(folder / f"{number}.bin", documents)
    for path in folder.iterdir():
        (bucket / path.name).write_bytes(path.read_bytes())


def run_alone(values: dict[str, object], steps: int) -> Lines:
    """Contenders that took turns could read ahead while they wait for their turn."""
    return take_turns({"only": Contender("ours.py", values, 1)}, steps)["only"]


def percent_waiting(name: str, lines: Lines) -> float:
    """Over the whole run, including the first step, for which nothing has been read ahead."""
    tokens = CPU["training.local_batch_size"] * CPU["training.seq_len"]
    steps = [tokens / line["tokens_per_second"] for line in lines]
    waits = [line["data_seconds"] for line in lines]
    print(
        f"{name}: waited {waits[0] * 1e3:.0f} ms in the first step, and then {statistics.mean(waits[1:]) * 1e3:.1f} ms "
        f"of a step's {statistics.mean(steps[1:]) * 1e3:,.0f}",
        flush=True,
    )
    return 100 * sum(waits) / sum(steps)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--latency", type=float, default=0.05, help="seconds added to each request")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    s3.isolate_environment()
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as cache,
        s3.moto_server() as endpoint,
        s3.Proxy(endpoint, options.latency) as proxy,
        s3.using(proxy.endpoint),
    ):
        bucket = s3.make_bucket(endpoint, "tokens")
        write_shards(Path(folder), bucket)
        values = CPU | {"training.data_cache_path": cache}
        remote = values | {"training.dataset_path": str(bucket)}
        runs = {
            "local copy": values | {"training.dataset_path": folder},
            "bucket": remote,
            "bucket, with mask_documents": remote | {"training.mask_documents": True},
        }
        rounds = [
            {name: percent_waiting(name, run_alone(run, options.steps)) for name, run in runs.items()}
            for _ in range(options.rounds)
        ]
    verdicts = [
        judge(f"{name}: waiting for data, in percent of the steps", [each[name] for each in rounds], at_most=5)
        for name in runs
    ]
    return 0 if all(verdicts) else 1
