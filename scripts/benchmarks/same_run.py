"""Whether this checkout and another train the same, bit for bit: for a change that should alter no result.

A dense, a sparse, a Muon, a chat and a streamed run take 20 steps on one rank and on four. Each step's loss and
gradient norm are compared, and so is every tensor of the last checkpoint.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from benchmarks.harness import ROOT, run_python
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

sys.path.append(str(ROOT))
from tests.support.kinds_of_run import write_runs

STEPS = 20
FOUR_RANKS = {
    "dense": {"parallelism.pipeline_parallel_degree": 2, "parallelism.tensor_parallel_degree": 2},
    "sparse": {"parallelism.expert_parallel_degree": 2, "training.local_batch_size": 2},
    "muon": {"parallelism.tensor_parallel_degree": 2, "training.local_batch_size": 4},
    "chat": {"parallelism.context_parallel_degree": 2, "training.local_batch_size": 4},
    "streamed": {"training.local_batch_size": 2},
}


def train(checkout: Path, settings: dict[str, Any], ranks: int) -> dict[str, Any]:
    """Each step's figures, and the last checkpoint's tensors."""
    with tempfile.TemporaryDirectory() as folder:
        settings = settings | {"training.steps": STEPS, "job.dump_folder": folder, "training.data_cache_path": folder}
        flags = [f"--{name}={value}" for name, value in settings.items()]
        environment = {"PYTHONPATH": str(checkout), "NGPU": str(ranks), "OMP_NUM_THREADS": "1"}
        os.chdir(checkout)  # `python -m` imports from the working folder first
        run_python("-m", "torchtitan", "launch", *flags, **environment)
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        dcp_to_torch_save(f"{folder}/checkpoint/step-{STEPS}", f"{folder}/state.pt")
        return {
            "steps": torch.tensor([[line["loss"], line["grad_norm"]] for line in lines], dtype=torch.float64),
            "checkpoint": torch.load(f"{folder}/state.pt"),
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--ranks", type=int, nargs="+", choices=[1, 4], default=[1, 4])
    options = parser.parse_args()
    checkouts = [ROOT.resolve(), options.checkout.resolve()]
    all_equal = True
    with tempfile.TemporaryDirectory() as folder:
        for name, settings in write_runs(Path(folder)).items():
            for ranks in options.ranks:
                layout = FOUR_RANKS[name] if ranks == 4 else {}
                ours, other = (train(checkout, settings | layout, ranks) for checkout in checkouts)
                try:
                    torch.testing.assert_close(ours, other, rtol=0, atol=0)
                    print(f"{name}, world size {ranks}: equal, with a last loss of {ours['steps'][-1, 0]}", flush=True)
                except AssertionError as difference:
                    all_equal = False
                    print(f"{name}, world size {ranks}: DIFFERENT. {difference}", flush=True)
    return 0 if all_equal else 1
