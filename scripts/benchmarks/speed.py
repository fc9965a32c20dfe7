"""Our trainer beside transformers' Llama in a plain loop, in turns, each in a process of its own.

Uses the GPU workload where there is a GPU, and otherwise the CPU one. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Iterator

import torch
from benchmarks import workloads
from benchmarks.harness import ROOT, WORKERS, Contender, judge, run_python, spread, steady, take_turns, train

from torchtitan.config.manager import load_config
from torchtitan.distributed.ranks import usable_cores
from torchtitan.plan import make_plan
from torchtitan.run import Run
from torchtitan.tools.estimate.job import Job

ON_GPU = torch.cuda.is_available()
WORKLOAD = workloads.GPU if ON_GPU else workloads.CPU
SPEED, MEMORY = "tokens_per_second", "peak_memory_gib"


def one_round() -> dict[str, dict[str, float]]:
    contenders = {"ours": Contender("ours.py", WORKLOAD, 1)}
    contenders |= {mode: Contender("peer.py", WORKLOAD, mode) for mode in ("eager", "compiled")}
    # A GPU cannot hold all three at once, and its speed is steady.
    groups = [{name: each} for name, each in contenders.items()] if ON_GPU else [contenders]
    steps = WORKLOAD["training.steps"]
    return {name: steady(lines) for group in groups for name, lines in take_turns(group, steps).items()}


def matrix_rate() -> float:
    device, dtype = ("cuda", "bfloat16") if ON_GPU else ("cpu", "float32")
    imports = "import torch; from torchtitan.metrics.reporter import measure_peak_flops"
    return float(run_python("-c", f"{imports}; print(measure_peak_flops(torch.device({device!r}), torch.{dtype}, 30))"))


def flops_per_token() -> int:
    config = load_config(overrides=WORKLOAD)
    shape = Run(config).shape
    return shape.flops_per_token(Job(config, shape, make_plan(config, shape, 1)).parameters, config.training.seq_len)


def against_peers(rounds: int) -> Iterator[bool]:
    turns, shares = [], []
    for _ in range(rounds):
        turns.append(one_round())
        shares.append(turns[-1]["ours"][SPEED] * flops_per_token() / matrix_rate())
    columns = {name: {key: [turn[name][key] for turn in turns] for key in (SPEED, MEMORY)} for name in turns[0]}
    for name, column in columns.items():
        print(f"{name}: {spread(column[SPEED], 0)} tokens/s, {spread(column[MEMORY])} GiB")
    print(f"our share of the matrix-multiply rate: {spread(shares)}")
    faster = max(("eager", "compiled"), key=lambda name: sum(columns[name][SPEED]))
    speed, memory = ([turn["ours"][key] / turn[faster][key] for turn in turns] for key in (SPEED, MEMORY))
    yield judge(f"speed against the {faster} peer", speed, at_least=1.05 if ON_GPU else 1.4)
    if not ON_GPU:
        yield judge(f"memory against the {faster} peer", memory, at_most=0.7)
    elif "H200" in torch.cuda.get_device_name():
        yield judge("tokens/s on an H200", columns["ours"][SPEED], at_least=57_000)
        yield judge("GiB on an H200", columns["ours"][MEMORY], at_most=31.5)


def largest_model(rounds: int) -> Iterator[bool]:
    if torch.cuda.get_device_properties(0).total_memory < 100 * 2**30:
        print("8B stepping in backward: left out, as it needs a card of 100 GiB")
    else:
        yield judge("8B stepping in backward, GiB", [train(workloads.EARLY_8B)[-1][MEMORY]], at_most=97)


def two_ranks(rounds: int) -> Iterator[bool]:
    def pipeline(schedule: str, *split_points: str) -> dict[str, object]:
        options = {"degree": 2, "schedule": schedule, "split_points": split_points}
        keys = {f"parallelism.pipeline_parallel_{name}": value for name, value in options.items()}
        return keys | {"training.local_batch_size": 8}

    # The head costs nearly as much as five of this model's blocks, so its rank gets two of the eight.
    layouts = {
        "FSDP=2": {},
        "PP=2, 1F1B": pipeline("1F1B", "layers.6"),
        "PP=2, ZBVZeroBubble": pipeline("ZBVZeroBubble", "layers.2", "layers.5", "norm"),
    }
    waiting = WORKLOAD | {"comm.train_timeout_seconds": 600}  # a second rank waits out the others' turns
    contenders = {name: Contender("ours.py", waiting | layout, 2) for name, layout in layouts.items()}
    turns = take_turns({"one": Contender("ours.py", WORKLOAD, 1), **contenders}, 1 + 4 * rounds, OMP_NUM_THREADS="1")
    speeds = {name: [line[SPEED] for line in lines[1:]] for name, lines in turns.items()}  # without the warm-up
    for name in layouts:
        ratios = [two / (2 * one) for two, one in zip(speeds[name], speeds["one"], strict=True)]
        yield judge(f"{name} against twice one rank, step by step", ratios, at_least=0.8)


def overhead(rounds: int) -> Iterator[bool]:
    share = float(run_python(WORKERS / "own_work.py", json.dumps(WORKLOAD)))
    yield judge("the trainer's own work, % of a step", [100 * share], at_most=3)
    with tempfile.TemporaryDirectory() as folder:
        started, line = time.perf_counter(), [ROOT / "run_train.sh", "--job.dump_folder", folder, "--training.steps=1"]
        with subprocess.Popen(
            line, stdout=subprocess.PIPE, text=True, env={**os.environ, "XDG_CACHE_HOME": folder}
        ) as run:
            seconds = [time.perf_counter() - started for text in run.stdout if " grad_norm " in text]
    yield judge("seconds until the default run's first step has ended", seconds, at_most=10)


def growth(rounds: int) -> Iterator[bool]:
    lines = train(workloads.TINY | {"training.steps": 2000, "metrics.enable_tensorboard": True})
    early, late = steady(lines[:200]), steady(lines[1800:])
    yield judge("time of a step, near 2,000 against up to 200", [early[SPEED] / late[SPEED]], at_most=1.1)
    yield judge("peak memory, at 2,000 against at 200", [late[MEMORY] / early[MEMORY]], at_most=1.02)


def main() -> int:
    parts = [against_peers, largest_model] if ON_GPU else [against_peers, two_ranks, overhead, growth]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[part.__name__ for part in parts])
    options = parser.parse_args()
    hardware = torch.cuda.get_device_name() if ON_GPU else f"{platform.machine()}, {usable_cores()} cores"
    print(f"torch {torch.__version__}, {hardware}; median (least to most) of {options.rounds} rounds", flush=True)
    chosen = [part for part in parts if part.__name__ in (options.only or [part.__name__])]
    verdicts = [verdict for part in chosen for verdict in part(options.rounds)]
    return 0 if all(verdicts) else 1
