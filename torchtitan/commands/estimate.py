"""Predict a run's memory, traffic and duration without the hardware. Other flags configure the run."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from torchtitan.commands.arguments import Parser, number, read_config
from torchtitan.errors import UserError
from torchtitan.estimate.job import Job
from torchtitan.estimate.memory import fullest_rank
from torchtitan.estimate.search import HEADROOM, fitting_layouts
from torchtitan.estimate.speed import Hardware, pipeline_bubble, step_seconds, traffic
from torchtitan.files import GIB
from torchtitan.plan import find_shape, make_plan

_LISTED_LAYOUTS = 5


def main(arguments: Sequence[str]) -> int:
    parser = Parser("estimate", __doc__)
    parser.option("world_size", type=number(int, 1, 2**20), default=1, help="ranks in the job (default: 1)")
    parser.option("memory_gib", type=number(float, 0.001), help="list the layouts that fit this much for each rank")
    parser.option("mfu", type=number(float, 0.001, 1), default=0.4, help="for the duration (default: 0.4)")
    parser.option("peak_tflops", type=number(float, 0.001), default=989.0, help="of one rank (default: an H100's)")
    parser.option("device", choices=["cuda", "cpu"], default="cuda", help="sets the defaults (default: cuda)")
    parser.option("json", action="store_true")
    options, flags = parser.parse_known_args(arguments)
    config = read_config("estimate", flags)
    if config.model.name != "llama3":
        raise UserError(f"The estimate knows Llama's block only, not {config.model.name}'s. Try a dry run.")
    shape = find_shape(config)
    job = Job(config, shape, make_plan(config, shape, options.world_size), options.device)
    hardware = Hardware(options.peak_tflops, options.mfu)
    figures = estimate(job, hardware)
    if options.memory_gib:
        figures["layouts"] = [
            {"flags": layout.flags, "peak_memory_gib": layout.peak_bytes / GIB, "modelled_step_seconds": layout.seconds}
            for layout in fitting_layouts(job, options.memory_gib * GIB, hardware)[:_LISTED_LAYOUTS]
        ]
    print(json.dumps(figures, indent=2) if options.json else _as_text(job, hardware, figures, options.memory_gib))
    return 0


def estimate(job: Job, hardware: Hardware) -> dict[str, Any]:
    def peak(early: bool) -> float:
        config = job.config.with_values({"optimizer.early_step_in_backward": early})
        plan = make_plan(config, job.shape, job.layout.world_size)
        return fullest_rank(replace(job, config=config, plan=plan)).total

    memory, seconds = fullest_rank(job), step_seconds(job, hardware)
    tied_copy = job.end_parameters * job.shape.tie_embeddings
    offloaded = 4 * job.master_bytes * job.parameters * job.config.training.enable_cpu_offload
    return {
        "parameters": job.parameters,
        "peak_memory_gib": memory.total / GIB,
        "memory_gib": {name: size / GIB for name, size in asdict(memory).items()},
        "offloaded_gib": offloaded * job.layout.replicate / job.layout.world_size / GIB,
        "early_step_saving_gib": (peak(False) - peak(True)) / GIB,
        "pipeline_bubble": pipeline_bubble(job),
        "traffic_gib_per_step": {kind: size / GIB for kind, size in traffic(job).items() if size},
        "checkpoint_gib": (3 * job.parameters + tied_copy) * job.master_bytes / GIB,
        "step_seconds": seconds,
        "run_hours": seconds * job.config.training.steps / 3600,
    }


def _as_text(job: Job, hardware: Hardware, figures: dict[str, Any], memory_gib: float | None) -> str:
    def listed(sizes: dict[str, float]) -> str:
        return ", ".join(f"{name} {size:,.2f}" for name, size in sizes.items())

    layout, is_early = job.layout, job.config.optimizer.early_step_in_backward
    rows = {
        "Model": f"{job.config.model.flavor}, {figures['parameters']:,} parameters",
        "Layout": f"{layout.describe()}; {layout.tokens_per_step:,} tokens a step",
        "Fullest rank": f"{figures['peak_memory_gib']:,.2f} GiB of tensors: {listed(figures['memory_gib'])}",
        "On the host": f"{figures['offloaded_gib']:,.2f} GiB for each rank" if figures["offloaded_gib"] else "",
        "Early stepping": f"{'saves' if is_early else 'would save'} {figures['early_step_saving_gib']:,.2f} GiB",
        "Pipeline bubble": f"{figures['pipeline_bubble']:.1%}",
        "Traffic a step": f"{listed(figures['traffic_gib_per_step']) or 0} GiB from each rank",
        "Checkpoint": f"{figures['checkpoint_gib']:,.2f} GiB",
        "Duration": f"{figures['step_seconds']:,.3g} s a step, {figures['run_hours']:,.1f} h for "
        f"{job.config.training.steps:,} steps, at {hardware.mfu:.0%} of {hardware.peak_tflops:g} TFLOP/s",
    }
    lines = [f"{name:<16} {text}" for name, text in rows.items() if text]
    if memory_gib and not figures["layouts"]:
        lines.append(f"\nNo layout fits {memory_gib:g} GiB. Add ranks, early stepping or CPU offload.")
    elif memory_gib:
        lines.append(
            f"\nLayouts within {HEADROOM:.0%} of {memory_gib:g} GiB, best first. The ranking is a model, not a "
            "measurement: time the first few."
        )
        for found in figures["layouts"]:
            lines.append(f"  {found['peak_memory_gib']:.1f} GiB, {found['modelled_step_seconds']:.3g} s a step:")
            lines.append(f"    {found['flags']}")
    return "\n".join(lines)
