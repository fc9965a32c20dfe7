"""Tokens/s, MFU and peak memory of one model on this machine's GPU, on random tokens. gpu_report.py runs each."""

import argparse
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

from benchmarks import workloads
from benchmarks.harness import Contender, job_settings, steady, take_turns

from torchtitan.train import configure_allocator

configure_allocator()

import torch  # noqa: E402

from torchtitan import Config, StepRecord, build_trainer, load_config  # noqa: E402
from torchtitan.build import build_model  # noqa: E402
from torchtitan.distributed.device import peak_memory_gib  # noqa: E402
from torchtitan.metrics.reporter import peak_flops  # noqa: E402
from torchtitan.run import Run  # noqa: E402

GPU = torch.device("cuda", 0)
WARMUP_STEPS, TIMED_STEPS = 2, 4
PUBLISHED_8B = "6,667 (torchtitan, bfloat16, 500 W), 14,451 (Megatron-Bridge, FP8)"
PUBLISHED_SPARSE = "12,040 (NeMo Automodel, forced balance)"
# What the shipped configs would download or write.
OFFLINE = {"training.dataset": "local", "model.tokenizer_path": "", "checkpoint.enable": False}
OFFLINE |= {"metrics.enable_tensorboard": False, "training.dataloader.num_workers": 0}
TOY = {"model.dim": 64, "model.n_layers": 2, "model.n_heads": 4, "model.n_kv_heads": 2, "model.head_dim": 16}
TOY |= {"model.ffn_hidden_dim": 96, "model.vocab_size": 512, "training.seq_len": 32}
TOY_EXPERTS = {"model.n_experts": 8, "model.n_active_experts": 2, "model.expert_hidden_dim": 96}


def report(title: str, config: Config, tokens_per_second: float, memory_gib: float) -> None:
    shape = Run(config).shape
    flops = shape.flops_per_token(build_model(config, shape, GPU).parameter_count(), config.training.seq_len)
    mfu = tokens_per_second * flops / peak_flops(GPU, torch.bfloat16)[0]
    print(f"result: {title}: {tokens_per_second:,.0f} tokens/s, MFU {mfu:.1%}, peak {memory_gib:.1f} GiB")


def median_speed(steps: Iterator[StepRecord], tokens: int, *, replayed: bool) -> float:
    """A step's update may still be queued when its record comes, so the clock waits for the device."""
    seconds = []
    for _ in range(WARMUP_STEPS + TIMED_STEPS):
        started, record = time.perf_counter(), next(steps)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
        if record.skipped or record.replayed != replayed:
            sys.exit(f"Step {record.step} is not what was to be timed: {record}")
    return tokens / statistics.median(seconds[WARMUP_STEPS:])


def measure(title: str, shipped: str | None, values: dict[str, Any], *, with_replay: bool = False) -> None:
    with job_settings(values | {"training.steps": 100}) as settings:
        config = load_config(["--job.config_file", shipped] if shipped else [], settings)
        with build_trainer(config) as trainer:
            steps, tokens = trainer.steps(), trainer.world.layout.tokens_per_step
            report(title, config, median_speed(steps, tokens, replayed=False), peak_memory_gib(GPU))
            if with_replay:
                # The embedding's gradient comes last, so every other weight has to be undone: the costliest replay.
                trainer.executor.parts[0].tok_embeddings.weight.register_hook(lambda gradient: gradient.mul_(1e9))
                report("with a replay", config, median_speed(steps, tokens, replayed=True), peak_memory_gib(GPU))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["1b", "1b_peer", "8b", "sparse"])
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the benchmark itself")
    options = parser.parse_args()
    sizes = TOY if options.toy else {}
    if options.toy:
        print("result: TOY SIZES: the figures below say nothing about the model or the batch that they name")

    if options.model == "1b":
        measure("untied, 2 × 4,096 tokens, compiled", None, workloads.GPU | sizes)
    elif options.model == "1b_peer":
        workload = workloads.GPU | sizes
        lines = take_turns({"peer": Contender("peer.py", workload, "eager")}, WARMUP_STEPS + TIMED_STEPS)["peer"]
        report("the same model and batch", load_config(overrides=workload), *steady(lines, WARMUP_STEPS).values())
    elif options.model == "8b":
        no_early_clipping = {"model.vocab_size": 128_256, "training.max_norm": 1000}
        measure("without a replay", "llama3_8b_1gpu", OFFLINE | no_early_clipping | sizes, with_replay=True)
        print(f"result: published, for each of 8 H100s: {PUBLISHED_8B}")
    else:
        on_one_gpu = {"model.n_layers": 3, "model.vocab_size": 151_936, "parallelism.expert_parallel_degree": 1}
        measure("3 of 48 layers", "qwen3_30b_a3b", OFFLINE | on_one_gpu | sizes | (TOY_EXPERTS if options.toy else {}))
        print(f"result: published, all 48 layers, for each of 8 H100s: {PUBLISHED_SPARSE}")
