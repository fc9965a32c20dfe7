"""Counts what a step of each shipped GPU config asks of rank 0's GPU. Needs no GPU, and measures no time.

It runs one layer and two layers at full width on fake CUDA tensors, through Inductor for an H100, and extends the
difference to the model's depth. Exits with 1 if a target is missed.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.harness import ROOT, WORKERS, judge, run_python
from benchmarks.workloads import SHIPPED_GPU_CONFIGS

sys.path.insert(0, str(ROOT))
from tests.support import mock_cuda

REPLAYED, EXPERT_LAYER, UNDO = "llama3_8b_1gpu, replayed", "one expert layer of qwen3_30b_a3b", "undo in llama3_8b_1gpu"
# The config, and what workers/gpu_work.py counts of it.
ROWS = {name: (name, "step") for name in SHIPPED_GPU_CONFIGS} | {
    REPLAYED: ("llama3_8b_1gpu", "replay"),
    UNDO: ("llama3_8b_1gpu", "undo"),
    EXPERT_LAYER: ("qwen3_30b_a3b", "expert_layer"),
}
HEADINGS = "GEMM TFLOP", "attention TFLOP", "other GB", "launches", "collectives", "their GB", "host syncs"


class Counts:
    def __init__(self, row: str, checkout: Path) -> None:
        config, what = ROWS[row]
        with tempfile.TemporaryDirectory() as folder:
            # The other checkout gives the product and its configs, and this one the mock.
            for name in ("torchtitan", "train_configs"):
                Path(folder, name).symlink_to(checkout.resolve() / name)
            paths = f"{folder}:{mock_cuda.environment()['PYTHONPATH']}"
            output = run_python(WORKERS / "gpu_work.py", config, SHIPPED_GPU_CONFIGS[config], what, PYTHONPATH=paths)
        self.entries = json.loads(output.splitlines()[-1])  # kind, name, line, calls, FLOPs or bytes
        self.calls, self.amounts = Counter[str](), Counter[str]()
        for kind, _, _, calls, amount in self.entries:
            self.calls[kind] += calls
            self.amounts[kind] += amount

    def cells(self) -> list[str]:
        calls, amounts = self.calls, self.amounts
        return [
            *(f"{amounts[kind] / 1e12:,.1f}" for kind in ("gemm", "attention")),
            f"{amounts['kernel'] / 1e9:,.1f}",
            f"{calls['gemm'] + calls['attention'] + calls['kernel']:,}",
            f"{calls['collective']:,}",
            f"{amounts['collective'] / 1e9:,.1f}",
            f"{calls['sync']:,}",
        ]

    def print_profile(self, lines: int) -> None:
        kernels = sorted((entry for entry in self.entries if entry[0] == "kernel"), key=lambda entry: -entry[-1])
        for _, name, line, calls, amount in kernels[:lines]:
            print(f"    {amount / 1e9:9,.1f} GB {calls:7,} launches  {line:<28} {name[:70]}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="count only the rows whose names contain this")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="count another checkout's code too")
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="list each row's N largest kernels")
    options = parser.parse_args()
    try:
        mock_cuda.library()
    except mock_cuda.Unavailable as reason:
        sys.exit(f"error: {reason}.")
    checkouts = {"": ROOT} | ({", other checkout": options.against} if options.against else {})

    print("Counted on fake tensors. None of this is a measurement of a GPU.\n")
    print(f"| a step on rank 0 | {' | '.join(HEADINGS)} |\n|{'---|' * (1 + len(HEADINGS))}")
    traffic = {}
    for row in (row for row in ROWS if options.only in row):
        for suffix, checkout in checkouts.items():
            counts = Counts(row, checkout)
            traffic.setdefault(row, []).append(counts.amounts["kernel"])
            print(f"| {row}{suffix} | {' | '.join(counts.cells())} |", flush=True)
            counts.print_profile(options.profile)
    verdicts = [
        judge(f"{row}: bytes against the other checkout", [traffic[row][0] / traffic[row][1]], at_most=0.5)
        for row in (EXPERT_LAYER, UNDO)
        if options.against and row in traffic
    ]
    return 0 if all(verdicts) else 1
