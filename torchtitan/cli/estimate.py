"""Predict a run's memory, traffic and duration without the hardware. Other flags configure the run."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from torchtitan.cli.arguments import Parser, number, read_config
from torchtitan.config.layout import fewest_ranks, resolve_layout
from torchtitan.plan import make_plan
from torchtitan.run import Run
from torchtitan.tools.estimate.job import Job
from torchtitan.tools.estimate.memory import fullest_rank
from torchtitan.tools.estimate.search import HEADROOM, Candidate, fitting_layouts, own_layout
from torchtitan.tools.estimate.speed import Hardware, can_replay, pipeline_bubble, seconds_at_peak, step_time, traffic
from torchtitan.utils.files import GIB

_LISTED_LAYOUTS = 5
_LITTLE = 0.02  # of the peak


def main(arguments: Sequence[str]) -> int:
    parser = Parser("estimate", __doc__)
    parser.option("world_size", type=number(int, 1, 2**20), help="ranks in the job (default: the fewest)")
    parser.option("memory_gib", type=number(float, 0.001), help="list the layouts that fit this much for each rank")
    parser.option("mfu", type=number(float, 0.001, 1), default=0.6, help="of the kernels alone (default: 0.6)")
    parser.option("peak_tflops", type=number(float, 0.001), default=989.0, help="of one rank (default: an H100's)")
    parser.option("device", choices=["cuda", "cpu"], default="cuda", help="sets the defaults (default: cuda)")
    parser.option("json", action="store_true")
    options, flags = parser.parse_known_args(arguments)
    config = read_config("estimate", flags)
    world_size = options.world_size or fewest_ranks(config)
    run = Run(config).with_length_in_steps(resolve_layout(config, world_size))
    job = Job(run.config, run.shape, make_plan(run.config, run.shape, world_size), options.device)
    hardware = Hardware(options.peak_tflops, options.mfu)
    figures = estimate(job, hardware)
    if options.memory_gib:
        figures |= _ranking(job, hardware, options.memory_gib * GIB)
    print(json.dumps(figures, indent=2) if options.json else _as_text(job, hardware, figures, options.memory_gib))
    return 0


def estimate(job: Job, hardware: Hardware) -> dict[str, Any]:
    after, within = (job.with_values({"optimizer.early_step_in_backward": mode}) for mode in (False, True))
    saving = fullest_rank(after).total - fullest_rank(within).total
    memory, time = fullest_rank(job), step_time(job, hardware)
    return {
        "parameters": job.parameters,
        "trained_parameters": int(job.model.weights.whole.trained),
        "active_parameters": job.shape.active_parameters(job.parameters),
        "peak_memory_gib": memory.total / GIB,
        "memory_gib": {name: size / GIB for name, size in asdict(memory).items()},
        "offloaded_gib": job.offloaded_bytes / GIB,
        "early_step_saving_gib": saving / GIB,
        "early_step_saves_little_because": _why_little(within) if saving < _LITTLE * memory.total else None,
        "pipeline_bubble": pipeline_bubble(job),
        "traffic_gib_per_step": {kind: size / GIB for kind, size in traffic(job).items() if size},
        "checkpoint_gib": job.model.weights.checkpoint_bytes / GIB,
        "step_seconds": time.total,
        "step_seconds_by_part": asdict(time),
        "replayed_step_seconds": step_time(job, hardware, replayed_share=1).total if can_replay(job) else None,
        "mfu": seconds_at_peak(job, hardware) / time.total,
        "steps": job.config.training.steps,
        "run_hours": time.total * job.config.training.steps / 3600,
    }


def _why_little(job: Job) -> str:
    """Why stepping in backward frees next to nothing in this job, and what would change that."""
    clipping, layout = job.plan.clipping, job.layout
    if clipping.route == "deferred" or not clipping.frees_gradients:
        return f"it gains {clipping.gain}" if not clipping.is_warning else clipping.description
    if (shards := layout.weight_shards * layout.tensor) > 2:
        return f"each rank holds only 1/{shards} of the gradients; fewer ranks would save more"
    is_full = job.config.activation_checkpoint.mode == "full"
    remedy = "fewer tokens in a microbatch" if is_full else "--activation_checkpoint.mode full"
    return f"activations set the peak, before most gradients exist; {remedy} would change that"


def _ranking(job: Job, hardware: Hardware, memory_bytes: float) -> dict[str, Any]:
    """The best layouts that fit. The job's own takes the last row if it fits and ranks lower."""
    own, ranked = own_layout(job, hardware), fitting_layouts(job, memory_bytes, hardware)
    listed = ranked[:_LISTED_LAYOUTS]
    if own in ranked[_LISTED_LAYOUTS:]:
        listed[-1] = own

    def row(layout: Candidate) -> dict[str, Any]:
        return {
            "flags": layout.flags,
            "peak_memory_gib": layout.peak_bytes / GIB,
            "modelled_step_seconds": layout.seconds,
            "place": ranked.index(layout) + 1 if layout in ranked else None,
            "is_own": layout == own,
            "changes_the_numbers": layout.changes_the_numbers,
        }

    return {"layouts": [row(layout) for layout in listed], "own_layout": row(own)}


def _as_text(job: Job, hardware: Hardware, figures: dict[str, Any], memory_gib: float | None) -> str:
    def listed(sizes: dict[str, float]) -> str:
        return ", ".join(f"{name} {size:,.2f}" for name, size in sizes.items())

    layout, in_backward = job.layout, job.config.optimizer.early_step_in_backward
    parts, replayed = figures["step_seconds_by_part"], figures["replayed_step_seconds"]
    saves = "saves" if in_backward else "would save"
    frozen = figures["parameters"] - figures["trained_parameters"]
    rows = {
        "Model": f"{job.config.model.flavor}, {figures['parameters']:,} parameters",
        "Active": f"{figures['active_parameters']:,} parameters for a token" if layout.has_experts else "",
        "Frozen": f"{frozen:,} parameters" if frozen else "",
        "Layout": f"{layout.describe()}; {layout.tokens_per_step:,} tokens a step",
        "Fullest rank": f"{figures['peak_memory_gib']:,.2f} GiB of tensors: {listed(figures['memory_gib'])}",
        "On the host": f"{figures['offloaded_gib']:,.2f} GiB for each rank" if figures["offloaded_gib"] else "",
        "In backward": f"stepping there {saves} {figures['early_step_saving_gib']:,.2f} GiB",
        "": figures["early_step_saves_little_because"],
        "Pipeline bubble": f"{figures['pipeline_bubble']:.1%}",
        "Traffic a step": f"{listed(figures['traffic_gib_per_step']) or 0} GiB from each rank",
        "Checkpoint": f"{figures['checkpoint_gib']:,.2f} GiB",
        "Duration": f"{figures['step_seconds']:,.3g} s a step, {figures['run_hours']:,.1f} h for "
        f"{job.config.training.steps:,} steps",
        "Seconds a step": ", ".join(f"{name} {part:,.3g}" for name, part in parts.items() if part),
        "With a replay": f"{replayed:,.3g} s a step; the duration assumes that 2% are replayed" if replayed else "",
        "MFU": f"{figures['mfu']:.0%} of {hardware.peak_tflops:g} TFLOP/s, with kernels that reach {hardware.mfu:.0%}",
    }
    lines = [f"{name:<16} {text}" for name, text in rows.items() if text]
    return "\n".join([*lines, *(_ranking_lines(figures, memory_gib) if memory_gib else ())])


def _ranking_lines(figures: dict[str, Any], memory_gib: float) -> Iterator[str]:
    layouts, own = figures["layouts"], figures["own_layout"]
    if layouts:
        yield (
            f"\nLayouts within {HEADROOM:.0%} of {memory_gib:g} GiB, best first. The ranking is a model, not a "
            "measurement: time the first few. Those without a mark train the same as yours."
        )
    else:
        yield f"\nNo layout fits {memory_gib:g} GiB. Add ranks, or lower training.seq_len."
    for row in layouts if own["place"] else [*layouts, own]:
        place = f"{row['place']}." if row["place"] else "Does not fit:"
        whose = " (your layout)" if row["is_own"] else ""
        whose += " (bfloat16 state changes the numbers)" * row["changes_the_numbers"]
        yield f"  {place} {row['peak_memory_gib']:.1f} GiB, {row['modelled_step_seconds']:,.3g} s a step{whose}:"
        yield f"    {row['flags']}"
