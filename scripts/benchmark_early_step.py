"""What stepping in backward saves and costs, with 155M parameters and 128 tokens a step."""

import argparse
import sys

from benchmarks import workloads
from benchmarks.harness import judge, spread, steady, train

EARLY = {"optimizer.early_step_in_backward": True}
MODES = {
    "ordinary": {"training.max_norm": 1e9},
    "no replay": {**EARLY, "training.max_norm": 1e9},
    "every step replayed": {**EARLY, "training.max_norm": 1.0, "training.steps": 5},
}


def gradients_gib() -> float:
    sizes = {name.removeprefix("model."): value for name, value in workloads.LARGE_GRADIENTS.items()}
    block = 4 * sizes["dim"] ** 2 + 3 * sizes["dim"] * sizes["ffn_hidden_dim"] + 2 * sizes["dim"]
    return 4 * (sizes["n_layers"] * block + (2 * sizes["vocab_size"] + 1) * sizes["dim"]) / 2**30


def measure(mode: str) -> dict[str, float]:
    lines = train(workloads.LARGE_GRADIENTS | MODES[mode])
    if {line["replayed"] for line in lines} != {mode == "every step replayed"}:
        sys.exit(f"The run named {mode!r} did not replay as it was meant to.")
    return steady(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = [{mode: measure(mode) for mode in MODES} for _ in range(parser.parse_args().rounds)]
    print(f"gradients: {gradients_gib():.2f} GiB")
    times, savings = {}, {}
    for mode in MODES:
        peaks = [turn[mode]["peak_memory_gib"] for turn in rounds]
        times[mode] = [turn["ordinary"]["tokens_per_second"] / turn[mode]["tokens_per_second"] for turn in rounds]
        savings[mode] = [
            (turn["ordinary"]["peak_memory_gib"] - peak) / gradients_gib()
            for turn, peak in zip(rounds, peaks, strict=True)
        ]
        print(
            f"{mode}: {spread(peaks)} GiB, {spread(savings[mode])} of the gradients saved, time {spread(times[mode])}"
        )
    verdicts = [
        judge("share of the gradients saved", savings["no replay"], at_least=0.7),
        judge("time of a step without replay", times["no replay"], at_most=1.05),
    ]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
