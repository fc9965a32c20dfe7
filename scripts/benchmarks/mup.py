"""Sweeps the learning rate at a small and a large width, with and without muP, on a text file of your choice.

Prints a Markdown table of held-out losses. All runs take turns in this process, on one thread.
"""

import argparse
import json
import math
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from benchmarks.clipping import JOB, held_out_loss
from benchmarks.harness import judge

from torchtitan.build import build_trainer
from torchtitan.config.manager import load_config

NARROW, WIDE, HEAD_DIM = 32, 256, 16
NARROW_RATES = [0.001 * 2**power for power in range(2, 9)]
MIN_RATE, MAX_RATE = 1e-4, 2.0
HELD_OUT_TOKENS = 16_384
Losses = dict[float, float]  # by learning rate


def one_run(text: Path, steps: int, seed: int, optimizer: str, dim: int, mup: bool, lr: float) -> float:
    tokens = np.frombuffer(text.read_bytes(), np.uint8)
    training, held_out = np.split(tokens, [len(tokens) * 9 // 10])
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "training.npy"), training)
        values = JOB | {"model.dim": dim, "model.n_heads": dim // HEAD_DIM, "model.ffn_hidden_dim": 3 * dim}
        values |= {"optimizer.name": optimizer, "optimizer.lr": lr, "training.steps": steps, "debug.seed": seed}
        values |= {"job.dump_folder": folder, "training.dataset_path": f"{folder}/training.npy"}
        values |= {"model.base_dim": NARROW} if mup else {}
        with build_trainer(load_config(overrides=values)) as trainer:
            for _ in trainer.steps():
                pass
            return held_out_loss(trainer, held_out[:HELD_OUT_TOKENS])


def best_rate(losses: Losses) -> float:
    return min(losses, key=losses.__getitem__)


def sweep(loss_at: Callable[[float], float], rates: Iterable[float]) -> Losses:
    """Extends the grid by factors of 2 until the best rate is inside it."""
    losses = {lr: loss_at(lr) for lr in rates}
    while untried := {best_rate(losses) / 2, best_rate(losses) * 2} - losses.keys():
        lr = untried.pop()
        if not MIN_RATE <= lr <= MAX_RATE:
            raise SystemExit(f"error: No rate from {MIN_RATE:g} to {MAX_RATE:g} is the best. Is the text too short?")
        losses[lr] = loss_at(lr)
    return losses


def print_table(sweeps: dict[str, Losses]) -> None:
    rates = sorted({lr for losses in sweeps.values() for lr in losses})
    print("| learning rate | " + " | ".join(f"{lr:g}" for lr in rates) + " |\n" + "|---" * (len(rates) + 1) + "|")
    for name, losses in sweeps.items():
        cells = {lr: f"**{loss:.3f}**" if lr == best_rate(losses) else f"{loss:.3f}" for lr, loss in losses.items()}
        print(f"| {name} | " + " | ".join(cells.get(lr, "") for lr in rates) + " |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file; its last tenth is held out")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, help="keep each run's loss in this JSON file, and skip the runs it has")
    options = parser.parse_args()
    torch.set_num_threads(1)
    saved = json.loads(options.save.read_text()) if options.save and options.save.exists() else {}

    def loss_of(optimizer: str, dim: int, mup: bool, lr: float) -> float:
        arguments = options.text, options.steps, options.seed, optimizer, dim, mup, lr
        key = " ".join(map(str, arguments))
        if key not in saved:
            saved[key] = one_run(*arguments)
            if options.save:
                options.save.write_text(json.dumps(saved, indent=1))
        return saved[key] if math.isfinite(saved[key]) else math.inf

    sweeps, shifts = {}, {}
    for optimizer in ("AdamW", "Muon"):
        narrow = sweep(partial(loss_of, optimizer, NARROW, False), NARROW_RATES)  # muP changes nothing at this width
        tuned = best_rate(narrow)
        rates = [tuned / 4, tuned / 2, tuned, tuned * 2]
        standard, with_mup = (sweep(partial(loss_of, optimizer, WIDE, mup), rates) for mup in (False, True))
        sweeps[f"{optimizer}, width {NARROW}"] = narrow
        sweeps[f"{optimizer}, width {WIDE}"] = standard
        sweeps[f"{optimizer}, width {WIDE}, muP"] = with_mup
        shifts[optimizer] = max(best_rate(with_mup) / tuned, tuned / best_rate(with_mup))
    print_table(sweeps)
    met = [judge(f"{name} with muP, ratio of the best rates", [shift], at_most=2) for name, shift in shifts.items()]
    return 0 if all(met) else 1
