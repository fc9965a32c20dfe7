"""Predict a run's memory, traffic and duration without the hardware. Other flags configure the run."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from torchtitan.cli.arguments import Parser, number, read_config
from torchtitan.config.layout import fewest_ranks, resolve_layout
from torchtitan.run import Run
from torchtitan.tools.estimate.job import Job
from torchtitan.tools.estimate.memory import peak_memory
from torchtitan.tools.estimate.search import USABLE_MEMORY, Candidate, configured_layout, fitting_layouts
from torchtitan.tools.estimate.speed import (
    CLIPPED_FRACTION,
    Hardware,
    can_replay,
    pipeline_bubble,
    seconds_at_peak,
    step_time,
    traffic,
)
from torchtitan.utils.files import GIB

_LISTED_LAYOUTS = 5
_SMALL_SAVING = 0.02  # as a fraction of peak memory


def main(arguments: Sequence[str]) -> int:
    parser = Parser("estimate", __doc__)
    parser.option("world_size", type=number(int, 1, 2**20), help="ranks in the job (default: the fewest possible)")
    parser.option("memory_gib", type=number(float, 0.001), help="list the layouts that fit in this memory per rank")
    parser.option("mfu", type=number(float, 0.001, 1), default=0.6, help="MFU of the kernels alone (default: 0.6)")
    parser.option("peak_tflops", type=number(float, 0.001), default=989.0, help="of one GPU (default: an H100's)")
    parser.option("device", choices=["cuda", "cpu"], default="cuda", help="the device type to assume (default: cuda)")
    parser.option("json", action="store_true")
    options, flags = parser.parse_known_args(arguments)
    config = read_config("estimate", flags)
    world_size = options.world_size or fewest_ranks(config)
    run = Run(config).with_length_in_steps(resolve_layout(config, world_size))
    plan = run.layout_plan(world_size, options.device)
    steps_by_size = run.steps_by_batch_size(plan.layout)
    job = Job(run.config, run.shape, plan.with_batch_size(max(steps_by_size)), options.device)
    hardware = Hardware(options.peak_tflops, options.mfu)

    figures = estimate(job, hardware)
    if run.config.training.batch_schedule:
        figures |= _batch_schedule(job, hardware, steps_by_size)
    if options.memory_gib:
        figures |= _ranking(job, hardware, options.memory_gib * GIB)
    if options.json:
        print(json.dumps(figures, indent=2))
        return 0
    lines = list(_summary_lines(job, hardware, figures))
    if options.memory_gib:
        lines += _ranking_lines(figures, options.memory_gib)
    print("\n".join(lines))
    return 0


def estimate(job: Job, hardware: Hardware) -> dict[str, Any]:
    """The figures, as `--json` prints them."""
    after_backward = job.with_values({"optimizer.early_step_in_backward": False})
    in_backward = job.with_values({"optimizer.early_step_in_backward": True})
    saving = peak_memory(after_backward).total - peak_memory(in_backward).total
    memory = peak_memory(job)
    time = step_time(job, hardware)
    is_saving_small = saving < _SMALL_SAVING * memory.total
    return {
        "parameters": job.parameters,
        "trained_parameters": int(job.model.weights.whole.trained),
        "active_parameters": job.shape.active_parameters(job.parameters),
        "peak_memory_gib": memory.total / GIB,
        "memory_gib": {name: size / GIB for name, size in asdict(memory).items() if size or name != "ema"},
        "offloaded_gib": job.offloaded_bytes / GIB,
        "early_step_saving_gib": saving / GIB,
        "early_step_saves_little_because": _why_saving_is_small(in_backward) if is_saving_small else None,
        "pipeline_bubble": pipeline_bubble(job),
        "traffic_gib_per_step": {kind: size / GIB for kind, size in traffic(job).items() if size},
        "checkpoint_gib": job.model.weights.checkpoint_bytes / GIB,
        "step_seconds": time.total,
        "step_seconds_by_part": asdict(time),
        "replayed_step_seconds": step_time(job, hardware, replayed_fraction=1).total if can_replay(job) else None,
        "mfu": seconds_at_peak(job, hardware) / time.total,
        "steps": job.config.training.steps,
        "run_hours": time.total * job.config.training.steps / 3600,
    }


def _batch_schedule(job: Job, hardware: Hardware, steps_by_size: dict[int, int]) -> dict[str, Any]:
    """The steps that remain at each batch size, and their duration. All other figures are for the largest size."""
    parts = [
        {
            "global_batch_size": size,
            "steps": steps,
            "step_seconds": step_time(job.with_batch_size(size), hardware).total,
        }
        for size, steps in steps_by_size.items()
    ]
    hours = sum(part["steps"] * part["step_seconds"] for part in parts) / 3600
    return {"batch_schedule": parts, "steps": sum(steps_by_size.values()), "run_hours": hours}


def _why_saving_is_small(job: Job) -> str:
    """Explains why stepping in backward saves almost no memory in this job, and what would change that."""
    clipping, layout = job.plan.clipping, job.layout
    if not clipping.frees_gradients:
        return clipping.description if clipping.is_warning else f"it gains {clipping.gain}"
    shards = layout.weight_shards * layout.tensor
    if shards > 2:
        return f"each rank holds only 1/{shards} of the gradients; fewer ranks would save more"
    recomputes_all = job.config.activation_checkpoint.mode == "full"
    remedy = "fewer tokens in a microbatch" if recomputes_all else "--activation_checkpoint.mode full"
    return f"activations set the peak, before most gradients exist; {remedy} would change that"


def _ranking(job: Job, hardware: Hardware, memory_bytes: float) -> dict[str, Any]:
    """The best layouts that fit. If the configured layout fits but ranks lower, it replaces the last of them."""
    configured = configured_layout(job, hardware)
    ranked = fitting_layouts(job, memory_bytes, hardware)
    listed = ranked[:_LISTED_LAYOUTS]
    if configured in ranked[_LISTED_LAYOUTS:]:
        listed[-1] = configured

    def row(layout: Candidate) -> dict[str, Any]:
        return {
            "flags": layout.flags,
            "peak_memory_gib": layout.peak_bytes / GIB,
            "modelled_step_seconds": layout.seconds,
            "place": ranked.index(layout) + 1 if layout in ranked else None,
            "is_own": layout == configured,
            "changes_the_numbers": layout.changes_the_numbers,
        }

    return {"layouts": [row(layout) for layout in listed], "own_layout": row(configured)}


def _summary_lines(job: Job, hardware: Hardware, figures: dict[str, Any]) -> Iterator[str]:
    def listed(sizes: dict[str, float]) -> str:
        return ", ".join(f"{name} {size:,.2f}" for name, size in sizes.items())

    layout = job.layout
    frozen = figures["parameters"] - figures["trained_parameters"]
    saves = "saves" if job.config.optimizer.early_step_in_backward else "would save"
    seconds = figures["step_seconds_by_part"]
    replayed = figures["replayed_step_seconds"]
    assumption = f"the duration assumes that {CLIPPED_FRACTION:.0%} are replayed"
    remaining = "the remaining " if figures["steps"] < job.config.training.steps else ""
    batches = [
        f"{part['steps']:,} steps of {part['global_batch_size']:,} sequences at {part['step_seconds']:,.3g} s"
        for part in figures.get("batch_schedule", [])
    ]
    rows = {  # a row without text is left out
        "Model": f"{job.config.model.flavor}, {figures['parameters']:,} parameters",
        "Active": f"{figures['active_parameters']:,} parameters per token" if layout.has_experts else "",
        "Frozen": f"{frozen:,} parameters" if frozen else "",
        "Layout": f"{layout.describe()}; {layout.tokens_per_step:,} tokens per step",
        "Batch schedule": f"{', '.join(batches)}; figures per step are for the largest" if batches else "",
        "Peak memory": f"{figures['peak_memory_gib']:,.2f} GiB of tensors per rank: {listed(figures['memory_gib'])}",
        "Offloaded": f"{figures['offloaded_gib']:,.2f} GiB on the host per rank" if figures["offloaded_gib"] else "",
        "Early step": f"stepping in backward {saves} {figures['early_step_saving_gib']:,.2f} GiB",
        "": figures["early_step_saves_little_because"],
        "Pipeline bubble": f"{figures['pipeline_bubble']:.1%}",
        "Traffic": f"{listed(figures['traffic_gib_per_step']) or 0} GiB per step from each rank",
        "Checkpoint": f"{figures['checkpoint_gib']:,.2f} GiB",
        "Duration": f"{figures['step_seconds']:,.3g} s per step, {figures['run_hours']:,.1f} h for "
        f"{remaining}{figures['steps']:,} steps",
        "Step time (s)": ", ".join(f"{name} {value:,.3g}" for name, value in seconds.items() if value),
        "With a replay": f"{replayed:,.3g} s per step; {assumption}" if replayed else "",
        "MFU": f"{figures['mfu']:.0%} of {hardware.peak_tflops:g} TFLOP/s, with kernels that reach {hardware.mfu:.0%}",
    }
    return (f"{name:<16} {text}" for name, text in rows.items() if text)


def _ranking_lines(figures: dict[str, Any], memory_gib: float) -> Iterator[str]:
    layouts, configured = figures["layouts"], figures["own_layout"]
    if layouts:
        yield (
            f"\nLayouts within {USABLE_MEMORY:.0%} of {memory_gib:g} GiB, best first. The ranking is a model, not a "
            "measurement: time the first few. Unless marked otherwise, they train the same as your layout."
        )
    else:
        yield f"\nNo layout fits {memory_gib:g} GiB. Add ranks, or lower training.seq_len."
    for row in layouts if configured["place"] else [*layouts, configured]:
        place = f"{row['place']}." if row["place"] else "Does not fit:"
        marks = " (your layout)" if row["is_own"] else ""
        if row["changes_the_numbers"]:
            marks += " (bfloat16 state changes the numbers)"
        yield f"  {place} {row['peak_memory_gib']:.1f} GiB, {row['modelled_step_seconds']:,.3g} s per step{marks}:"
        yield f"    {row['flags']}"
