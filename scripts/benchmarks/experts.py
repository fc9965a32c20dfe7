"""A model with experts beside the same one in each of transformers' modes, and what stepping in backward frees."""

import argparse

from benchmarks import workloads
from benchmarks.harness import Contender, judge, spread, take_turns

# batched_mm is left out: it copies an expert's weights for each of its tokens, 19 GB a layer here.
PEERS = {
    "a loop over experts": ("eager", "eager"),
    "grouped GEMMs": ("grouped_mm", "eager"),
    "grouped GEMMs, compiled": ("grouped_mm", "compiled"),
}
FAMILIES = {"qwen3_moe": workloads.EXPERTS, "deepseek_v3": workloads.DEEPSEEK}
WARM_UP = 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12, help="which the contenders take in turn")
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--family", choices=list(FAMILIES), default="qwen3_moe")
    options = parser.parse_args()
    workload = FAMILIES[options.family]
    contenders = {
        "ours": Contender("ours.py", workload, 1),
        "ours, in backward": Contender("ours.py", workload | {"optimizer.early_step_in_backward": True}, 1),
    }
    for name in options.peers:
        experts, mode = PEERS[name]
        contenders[name] = Contender("peer.py", workload | {"experts_implementation": experts}, mode)
    turns = take_turns(contenders, WARM_UP + options.steps)
    speeds = {name: [line["tokens_per_second"] for line in lines[WARM_UP:]] for name, lines in turns.items()}
    memory = {name: lines[-1]["peak_memory_gib"] for name, lines in turns.items()}
    for name in turns:
        print(f"{name}: {spread(speeds[name], 0)} tokens/s, {memory[name]:.2f} GiB")
    print(f"replayed in backward: {sum(line['replayed'] for line in turns['ours, in backward'][WARM_UP:])} steps")
    peer = max(options.peers, key=lambda name: sum(speeds[name]))
    ratios = [own / theirs for own, theirs in zip(speeds["ours"], speeds[peer], strict=True)]
    print(f"memory with the ordinary step against {peer}: {memory['ours'] / memory[peer]:.2f}")
    verdicts = [
        judge(f"speed against {peer}", ratios, at_least=1.3),
        judge(f"memory in backward against {peer}", [memory["ours, in backward"] / memory[peer]], at_most=0.7),
    ]
    return 0 if all(verdicts) else 1
