"""Our trainer beside transformers' Llama in a plain loop, in turns, each in a process of its own."""

import argparse
import json
import sys

from benchmarks import workloads
from benchmarks.harness import ROOT, judge, run_python, spread, steady, train


def peer(workload: dict[str, object], mode: str) -> dict[str, float]:
    output = run_python(ROOT / "scripts/benchmarks/peer.py", json.dumps(workload), mode)
    return steady([json.loads(line) for line in output.splitlines() if line.startswith("{")])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = [
        {"ours": steady(train(workloads.CPU)), "eager": peer(workloads.CPU, "eager")}
        for _ in range(parser.parse_args().rounds)
    ]
    for name in rounds[0]:
        speeds, peaks = ([turn[name][key] for turn in rounds] for key in ("tokens_per_second", "peak_memory_gib"))
        print(f"{name}: {spread(speeds, 0)} tokens/s, {spread(peaks)} GiB")
    speed, memory = (
        [turn["ours"][key] / turn["eager"][key] for turn in rounds] for key in ("tokens_per_second", "peak_memory_gib")
    )
    return 0 if all([judge("speed", speed, at_least=1.25), judge("memory", memory, at_most=0.8)]) else 1


if __name__ == "__main__":
    sys.exit(main())
