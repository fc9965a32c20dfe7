"""Compares every clipping route with ordinary clipping, on a small model and a text file of your choice.

Prints a Markdown table and draws one plot. Each run has one thread and a process of its own.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from benchmarks import workloads
from benchmarks.harness import train

from torchtitan.batch import Batch
from torchtitan.build import build_trainer
from torchtitan.config.manager import load_config
from torchtitan.distributed.ranks import usable_cores
from torchtitan.trainer import Trainer

SEQ_LEN, MAX_NORM, CORRUPT_SHARE, SEEDS = 64, 1.0, 0.02, (0, 1, 2)
JOB = {
    "model.dim": 64,
    "model.n_layers": 2,
    "model.n_heads": 4,
    "model.ffn_hidden_dim": 176,
    "training.seq_len": SEQ_LEN,
    "training.local_batch_size": 12,
    "training.max_norm": MAX_NORM,
    "training.mixed_precision_param": "float32",
    "lr_scheduler.warmup_steps": 20,
    "lr_scheduler.decay_type": "cosine",
    "lr_scheduler.min_lr_factor": 0.1,
}
LEARNING_RATES = {"calm": 0.01, "corrupt batches": 0.01, "near divergence": 0.2}


def early(route: str, **options: int) -> dict[str, Any]:
    own = {f"optimizer.{name}": value for name, value in options.items()}
    return {"optimizer.early_step_in_backward": True, "optimizer.early_step_clipping": route, **own}


VARIANTS = {
    "ordinary": {},
    **{route: early(route) for route in ("exact", "deferred", "value", "running", "median")},
    "median, window 1": early("median", clip_window=1),
    **{route: early(route) for route in ("adaptive", "off")},
}


class AngleGauge:
    """The angle between a step's update and the one that ordinary clipping would make from the same state."""

    def __init__(self, trainer: Trainer) -> None:
        self.weights = list(trainer.optimizers.weights.values())
        self.gradients: dict[torch.Tensor, torch.Tensor] = {}
        run = trainer.executor.forward_backward

        def keep_raw_gradients(batch: Batch, on_final: Any) -> torch.Tensor:
            def keep(parameter: torch.Tensor) -> None:
                self.gradients[parameter] = parameter.grad.clone()
                on_final(parameter)

            return run(batch, keep)

        trainer.executor.forward_backward = keep_raw_gradients

    def flat(self, name: str) -> torch.Tensor:
        return torch.cat([getattr(weight, name).detach().flatten() for weight in self.weights])

    def before_step(self) -> None:
        self.state = [self.flat(name) for name in ("values", "exp_avg", "exp_avg_sq")]
        self.group, self.step = dict(self.weights[0].group), self.weights[0].step.item() + 1

    def degrees(self) -> float:
        (values, m, v), (beta1, beta2) = self.state, self.group["betas"]
        g = torch.cat([self.gradients[weight.parameter].flatten() for weight in self.weights])
        g *= min(1.0, MAX_NORM / (g.norm().item() + 1e-6))
        m = (beta1 * m + (1 - beta1) * g) / (1 - beta1**self.step)
        v = (beta2 * v + (1 - beta2) * g * g) / (1 - beta2**self.step)
        ordinary = (m / (v.sqrt() + self.group["eps"])).double()
        taken = (values * (1 - self.group["lr"] * self.group["weight_decay"]) - self.flat("values")).double()
        return math.degrees(math.acos(min(1.0, torch.cosine_similarity(ordinary, taken, dim=0).item())))


def corrupt_some_batches(trainer: Trainer, seed: int) -> None:
    """Now and then, a batch is one byte over and over, as in a corrupt file."""
    next_batch, chance = trainer.loader.next_batch, random.Random(seed)

    def maybe_corrupt() -> Batch:
        batch, byte = next_batch(), chance.randrange(256)
        return batch.map(lambda tokens: torch.full_like(tokens, byte)) if chance.random() < CORRUPT_SHARE else batch

    trainer.loader.next_batch = maybe_corrupt


def held_out_loss(trainer: Trainer, tokens: np.ndarray) -> float:
    windows = torch.tensor(tokens, device=trainer.world.device).long().unfold(0, SEQ_LEN + 1, SEQ_LEN)
    with trainer.executor.evaluating() as loss_of:
        total = sum(loss_of(rows).item() for rows in Batch(windows[:, :-1], windows[:, 1:]).split(64))
    return total / (len(windows) * SEQ_LEN)


def one_run(text: Path, steps: int, setting: str, variant: str, seed: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    tokens = np.frombuffer(text.read_bytes(), np.uint8)
    training, held_out = np.split(tokens, [len(tokens) * 9 // 10])
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "training.npy"), training)
        values = {**JOB, **VARIANTS[variant], "optimizer.lr": LEARNING_RATES[setting], "debug.seed": seed}
        values |= {"job.dump_folder": folder, "training.steps": steps}
        values["training.dataset_path"] = f"{folder}/training.npy"
        with build_trainer(load_config(overrides=values)) as trainer:
            if setting == "corrupt batches":
                corrupt_some_batches(trainer, seed)
            gauge, records, angles, seconds = AngleGauge(trainer), trainer.steps(), [], 0.0
            for _ in range(steps):
                gauge.before_step()
                started = time.thread_time()
                next(records)
                seconds += time.thread_time() - started
                angles.append(gauge.degrees())
            result = {"loss": held_out_loss(trainer, held_out), "clipped": trainer.state.clipped / steps}
    return {"setting": setting, "variant": variant, "angle": statistics.fmean(angles), "seconds": seconds, **result}


def peak_memory(variant: str) -> float:
    """On a model whose gradients are large enough to show, past any warm-up."""
    values = {**workloads.LARGE_GRADIENTS, **VARIANTS[variant], "training.steps": 3}
    return train(values | ({"optimizer.clip_warmup": 1} if variant == "adaptive" else {}))[-1]["peak_memory_gib"]


def column(runs: list[dict[str, Any]], setting: str, variant: str, name: str) -> list[float]:
    return [run[name] for run in runs if (run["setting"], run["variant"]) == (setting, variant)]


def print_table(runs: list[dict[str, Any]], memory: dict[str, float]) -> None:
    print("| setting | route | held-out loss | steps clipped | angle | time | memory |\n" + "|---" * 7 + "|")
    for setting, variant in itertools.product(LEARNING_RATES, VARIANTS):
        losses, clipped, angles, seconds = (
            column(runs, setting, variant, name) for name in ("loss", "clipped", "angle", "seconds")
        )
        slowdown = sum(seconds) / sum(column(runs, setting, "ordinary", "seconds"))
        print(
            f"| {setting if variant == 'ordinary' else ''} | {variant} "
            f"| {statistics.fmean(losses):.3f} ± {statistics.stdev(losses):.3f} | {statistics.fmean(clipped):.0%} "
            f"| {statistics.fmean(angles):.1f}° | {slowdown:.2f}× "
            f"| {memory[variant] / memory['ordinary']:.2f}× |"
        )


def plot(runs: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    panels = figure.subplots(1, len(LEARNING_RATES), sharey=True)
    for panel, setting in zip(panels, LEARNING_RATES, strict=True):
        ordinary = column(runs, setting, "ordinary", "loss")
        for variant in VARIANTS:
            gaps = np.subtract(column(runs, setting, variant, "loss"), ordinary)
            panel.plot(gaps, [variant] * len(gaps), "o", color="tab:blue", alpha=0.6)
        panel.axvline(0, color="grey", linewidth=0.8)
        panel.locator_params(axis="x", nbins=5)
        panel.set_title(setting)
    panels[0].invert_yaxis()
    figure.supxlabel("held-out loss minus that of ordinary clipping, one dot for each seed (left is better)")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file; its last tenth is held out")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--plot", type=Path, default=Path("clipping_study.png"))
    parser.add_argument("--save", type=Path, help="write every run's figures here, as JSON")
    options = parser.parse_args()
    cases = [(options.text, options.steps, *case) for case in itertools.product(LEARNING_RATES, VARIANTS, SEEDS)]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchtitan.build", "torch._dynamo"])
    with context.Pool(usable_cores(), maxtasksperchild=1) as pool:
        runs = pool.starmap(one_run, cases, chunksize=1)
    if options.save:
        options.save.write_text(json.dumps(runs))
    print_table(runs, {variant: peak_memory(variant) for variant in VARIANTS})
    plot(runs, options.plot)
