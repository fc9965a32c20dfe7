"""This checkout beside another, on the CPU workload, taking single steps in turn. Exits with 1 if it has fallen behind.

git worktree add /tmp/before main && python scripts/benchmark.py change /tmp/before
"""

import argparse
from pathlib import Path

from benchmarks import workloads
from benchmarks.harness import Contender, judge, take_turns

WARM_UP = 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    ours = Contender("ours.py", workloads.CPU, 1)
    other = ours._replace(checkout=options.checkout.resolve())
    turns = take_turns({"ours": ours, "other": other}, options.steps)
    pairs = list(zip(*turns.values(), strict=True))[WARM_UP:]
    speed, memory = (
        [own[key] / other[key] for own, other in pairs] for key in ("tokens_per_second", "peak_memory_gib")
    )
    verdicts = [judge("speed, step by step", speed, at_least=0.98), judge("peak memory", memory[-1:], at_most=1.02)]
    return 0 if all(verdicts) else 1
