"""How soon Muon here reaches the held-out loss of transformers' Llama with AdamW in a plain loop.

    python scripts/benchmark.py time-to-loss tinyshakespeare.txt --plot time_to_loss.png

Each contender gets the best of three learning rates. Ours then runs for other lengths, each with its schedule fitted to
it. Those runs share the cores, so the time of a step is measured afterwards, with the two taking single steps in turn.

With --speedrun, it trains examples/speedrun.py instead: at the small model's sizes, for a quarter of the peer's steps,
with the best of three learning rates, and with three seeds.
"""

import argparse
import json
import math
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchtitan import build_trainer, load_config
from torchtitan.config.schema import Config
from torchtitan.distributed.ranks import usable_cores

LARGER = {"model.dim": 256, "model.n_layers": 6, "model.n_heads": 4, "model.ffn_hidden_dim": 704}
LARGER |= {"training.seq_len": 128, "training.local_batch_size": 32, "lr_scheduler.warmup_steps": 25}
MODELS = {"small": {}, "larger": LARGER}
PEER_RATES = {"small": (1e-3, 2e-3, 4e-3), "larger": (5e-4, 1e-3, 2e-3)}
OUR_RATES = {"small": (2e-3, 4e-3, 8e-3), "larger": (3e-3, 6e-3, 1.2e-2)}
# Run lengths as shares of the peer's steps. The learning rate is tuned at the first length. Shorter runs follow if
# that one reached the peer's loss, and longer ones if it did not.
FIRST_SHARE, SHORTER, LONGER = 0.4, (0.25, 0.33), (0.5, 0.7)
SPEEDRUN_RATES = (6e-3, 1.2e-2, 2.4e-2)  # of Muon
SPEEDRUN_SEEDS = (0, 1, 2)  # the learning rate is tuned with the first
SPEEDRUN = {
    "experimental.custom_import": str(Path(__file__).parents[2] / "examples/speedrun.py"),
    "model.name": "speedrun",
    "model.rope_theta": 200.0,  # a sequence has only 64 tokens
    "training.steps": 500,
    "optimizer.name": "Muon",
    "optimizer.momentum": 0.88,
    "optimizer.param_groups": [
        {"pattern": "*embeddings.weight", "lr": 0.1, "weight_decay": 0.0},
        {"pattern": "output.weight", "lr": 4e-3, "weight_decay": 0.0},
        {"pattern": "*scale.weight", "lr": 0.02, "weight_decay": 0.0},
    ],
    "lr_scheduler.warmup_steps": 0,
    "lr_scheduler.decay_type": "linear",
    "lr_scheduler.decay_ratio": 0.8,
    "lr_scheduler.min_lr_factor": 0.0,
}
BOS, EOS = 256, 257
TIMED_STEPS = {"small": 60, "larger": 12}
Losses = Iterator[float]  # of each step, and at last on the held-out text


@dataclass(frozen=True)
class Run:
    lr: float
    tokens_per_step: int
    losses: list[float]
    held_out_loss: float

    @property
    def tokens(self) -> int:
        return self.tokens_per_step * len(self.losses)


def configure(text: Path, model: str, **changes: Any) -> Config:
    values = {"training.dataset_path": str(text), "validation.freq": 10**6, "job.sample_tokens": 0, **MODELS[model]}
    if model == "larger":  # one pass
        values["training.steps"] = int(0.9 * text.stat().st_size) // 4096
    return load_config(["--job.config_file", "shakespeare"], values | changes)


def peer(text: Path, model: str, lr: float) -> Losses:
    import transformers

    config = configure(text, model)
    shape, steps, length = config.model, config.training.steps, config.training.seq_len
    tokens = torch.tensor([BOS, *text.read_bytes(), EOS])
    cut = len(tokens) - round(len(tokens) * config.validation.held_out_share)
    training, held_out = (part.unfold(0, length + 1, length) for part in (tokens[:cut], tokens[cut:]))
    torch.manual_seed(0)
    sizes = {"hidden_size": shape.dim, "intermediate_size": shape.ffn_hidden_dim, "num_hidden_layers": shape.n_layers}
    llama = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=EOS + 1, num_attention_heads=shape.n_heads, use_cache=False, **sizes)
    )
    options, warmup = config.optimizer, config.lr_scheduler.warmup_steps
    optimizer = torch.optim.AdamW(
        llama.parameters(), lr, (options.beta1, options.beta2), weight_decay=options.weight_decay, fused=True
    )
    scheduler = transformers.get_scheduler(
        "cosine_with_min_lr", optimizer, warmup, steps, {"min_lr_rate": config.lr_scheduler.min_lr_factor}
    )

    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(llama(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())

    size = config.training.local_batch_size
    order = torch.cat([torch.randperm(len(training)) for _ in range(math.ceil(steps * size / len(training)))])
    for indices in order.split(size)[:steps]:
        loss = loss_of(training[indices])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(llama.parameters(), config.training.max_norm)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        yield loss.item()
    with torch.no_grad():
        yield sum(loss_of(rows).item() * len(rows) for rows in held_out.split(size)) / len(held_out)


def ours(text: Path, model: str, lr: float, share: float = FIRST_SHARE) -> Losses:
    whole = configure(text, model)
    changes = {"optimizer.name": "Muon", "optimizer.lr": lr, "training.steps": int(whole.training.steps * share)}
    changes["lr_scheduler.warmup_steps"] = round(whole.lr_scheduler.warmup_steps * share)
    return losses_of(text, model, changes)


def speedrun(text: Path, model: str, lr: float, seed: int = 0) -> Losses:
    return losses_of(text, model, SPEEDRUN | {"optimizer.lr": lr, "debug.seed": seed})


def losses_of(text: Path, model: str, changes: dict[str, Any]) -> Losses:
    with (
        tempfile.TemporaryDirectory() as folder,
        build_trainer(configure(text, model, **changes, **{"job.dump_folder": folder})) as trainer,
    ):
        for record in trainer.steps():
            yield record.loss
        yield record.validation.loss


def train(keep: Path, contender: Callable[..., Losses], text: Path, model: str, lr: float, *extra: float) -> Run:
    path = keep / f"{'-'.join(map(str, (model, contender.__name__, lr, *extra)))}.json"
    if not path.exists():
        *losses, held_out_loss = contender(text, model, lr, *extra)
        training = configure(text, model).training
        run = Run(lr, training.local_batch_size * training.seq_len, losses, held_out_loss)
        path.write_text(json.dumps(asdict(run)))
    run = Run(**json.loads(path.read_text()))
    print(f"{model}, {contender.__name__}, lr {lr:g}, {run.tokens:,} tokens: {run.held_out_loss:.4f}", flush=True)
    return run


def search(start: Callable[..., Future[Run]], text: Path, model: str, shorter: list[float]) -> tuple[Run, Run]:
    """The peer's best run, and our shortest that reaches its loss, or else our longest."""

    def best(runs: list[Future[Run]]) -> Run:
        return min((run.result() for run in runs), key=lambda run: run.held_out_loss)

    peers = [start(peer, text, model, lr) for lr in PEER_RATES[model]]
    first, target = best([start(ours, text, model, lr) for lr in OUR_RATES[model]]), best(peers)
    shares = shorter if first.held_out_loss <= target.held_out_loss else LONGER
    others = [start(ours, text, model, first.lr, share) for share in shares]
    runs = sorted([first, *(run.result() for run in others)], key=lambda run: run.tokens)
    return target, next((run for run in runs if run.held_out_loss <= target.held_out_loss), runs[-1])


def search_speedrun(start: Callable[..., Future[Run]], text: Path) -> list[Run]:
    """One run for each seed, at the best learning rate."""
    first_seed, *other_seeds = SPEEDRUN_SEEDS
    tuning = [start(speedrun, text, "small", lr, first_seed) for lr in SPEEDRUN_RATES]
    best = min((run.result() for run in tuning), key=lambda run: run.held_out_loss)
    others = [start(speedrun, text, "small", best.lr, seed) for seed in other_seeds]
    return [best, *(run.result() for run in others)]


def report_speedrun(text: Path, runs: list[Run]) -> None:
    losses = [run.held_out_loss for run in runs]
    at_edge = " (the edge of the grid)" if runs[0].lr in (min(SPEEDRUN_RATES), max(SPEEDRUN_RATES)) else ""
    peer_step, own_step = seconds_per_step(text, "small", speedrun)
    peer_seconds = peer_step * configure(text, "small").training.steps
    own_seconds = own_step * len(runs[0].losses)
    print(
        f"speedrun: at lr {runs[0].lr:g}{at_edge}, a mean of {statistics.mean(losses):.4f} "
        f"({', '.join(f'{loss:.4f}' for loss in losses)}) in {runs[0].tokens:,} tokens, and {own_seconds:.0f} s "
        f"against the peer's {peer_seconds:.0f} s ({own_seconds / peer_seconds:.2f})"
    )


def seconds_per_step(text: Path, model: str, own: Callable[..., Losses] = ours) -> list[float]:
    """The peer's and ours, on all cores."""
    contenders, seconds = [peer(text, model, 1e-3), own(text, model, 1e-3)], [[], []]
    for _ in range(TIMED_STEPS[model]):
        for steps, taken in zip(contenders, seconds, strict=True):
            started = time.perf_counter()
            next(steps)
            taken.append(time.perf_counter() - started)
    contenders[1].close()
    return list(map(statistics.median, seconds))


def draw(panels: Any, model: str, runs: tuple[Run, Run], seconds: list[float]) -> None:
    for panel, axis in zip(panels, ("tokens", "seconds"), strict=True):
        for label, run, step_seconds in zip(("transformers, AdamW", "ours, Muon"), runs, seconds, strict=True):
            x = np.arange(1, len(run.losses) + 1) * (run.tokens_per_step if axis == "tokens" else step_seconds)
            width = max(1, len(x) // 40)
            smoothed = np.convolve(run.losses, np.ones(width) / width, "valid")
            (line,) = panel.plot(x[width - 1 :], smoothed, label=f"{label}: training")
            panel.plot(x[-1], run.held_out_loss, "o", color=line.get_color(), label="held out")
        panel.set(xlabel=axis, ylabel="loss", ylim=(1.3, 2.8), title=f"{model} model")
    panels[0].legend(loc="upper right")


def main() -> None:
    from matplotlib.figure import Figure

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--speedrun", action="store_true", help="train examples/speedrun.py, and draw no plot")
    choice.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--plot", type=Path, default=Path("time_to_loss.png"))
    parser.add_argument("--keep", type=Path, help="a folder for finished runs, which are then not trained again")
    parser.add_argument("--shorter", nargs="*", type=float, default=SHORTER, help="shares of the peer's steps to try")
    options = parser.parse_args()
    text, figure = options.text.resolve(), Figure(figsize=(9, 3.2 * len(options.models)), layout="constrained")
    context, one_thread = multiprocessing.get_context("spawn"), partial(torch.set_num_threads, 1)
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(usable_cores(), context, one_thread) as pool:
        (keep := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        start = partial(pool.submit, train, keep)
        if options.speedrun:
            report_speedrun(text, search_speedrun(start, text))
            return
        found = {model: search(start, text, model, options.shorter) for model in options.models}
    for panels, (model, runs) in zip(figure.subplots(len(found), 2, squeeze=False), found.items(), strict=True):
        (theirs, own), step_seconds = runs, seconds_per_step(text, model)
        peer_seconds, own_seconds = (len(run.losses) * each for run, each in zip(runs, step_seconds, strict=True))
        verdict = "reached" if own.held_out_loss <= theirs.held_out_loss else "NOT reached"
        print(
            f"{model}: the peer's {theirs.held_out_loss:.4f} is {verdict} ({own.held_out_loss:.4f}) in {own.tokens:,} "
            f"of {theirs.tokens:,} tokens ({own.tokens / theirs.tokens:.2f}), and {own_seconds:.0f} of "
            f"{peer_seconds:.0f} s ({own_seconds / peer_seconds:.2f})"
        )
        draw(panels, model, runs, step_seconds)
    figure.savefig(options.plot, dpi=80)
