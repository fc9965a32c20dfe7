"""What stepping in backward saves and costs, with 155M parameters and 128 tokens a step."""

import argparse
import sys

from benchmarks import workloads
from benchmarks.harness import Contender, judge, spread, take_turns

EARLY = {"optimizer.early_step_in_backward": True, "training.max_norm": 1e9}
LOW = {**EARLY, "optimizer.state_dtype": "bfloat16"}
MODES = {
    "ordinary": {"training.max_norm": 1e9},
    "no replay": EARLY,
    "every step replayed": {**EARLY, "training.max_norm": 1e-3},
    "bfloat16 state": LOW,
    "bfloat16 state, compiled update": {**LOW, "compile.enable": True, "compile.components": ["optimizer"]},
}
WARM_UP = 2


def parameters() -> int:
    sizes = {name.removeprefix("model."): value for name, value in workloads.LARGE_GRADIENTS.items()}
    block = 4 * sizes["dim"] ** 2 + 3 * sizes["dim"] * sizes["ffn_hidden_dim"] + 2 * sizes["dim"]
    return sizes["n_layers"] * block + (2 * sizes["vocab_size"] + 1) * sizes["dim"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of four steps, which the modes take in turn")
    contenders = {mode: Contender("ours.py", workloads.LARGE_GRADIENTS | own, 1) for mode, own in MODES.items()}
    turns = take_turns(contenders, WARM_UP + 4 * parser.parse_args().rounds)
    times, saved_bytes, ordinary = {}, {}, turns["ordinary"]
    for mode, lines in turns.items():
        if {line["replayed"] for line in lines} != {mode == "every step replayed"}:
            sys.exit(f"The run named {mode!r} did not replay as it was meant to.")
        pairs = list(zip(ordinary, lines, strict=True))[WARM_UP:]
        times[mode] = [theirs["tokens_per_second"] / own["tokens_per_second"] for theirs, own in pairs]
        peak = lines[-1]["peak_memory_gib"]
        saved_bytes[mode] = (ordinary[-1]["peak_memory_gib"] - peak) * 2**30 / parameters()
        print(f"{mode}: {peak:.2f} GiB, {saved_bytes[mode]:.2f} bytes per parameter saved, time {spread(times[mode])}")
    verdicts = [
        judge("share of the gradients saved", [saved_bytes["no replay"] / 4], at_least=0.7),
        judge("time of a step without replay", times["no replay"], at_most=1.05),
    ]
    for mode in list(MODES)[-2:]:
        verdicts.append(judge(f"{mode}: bytes per parameter saved", [saved_bytes[mode]], at_least=7))
        verdicts.append(judge(f"{mode}: time of a step", times[mode], at_most=1.15))
    return 0 if all(verdicts) else 1
