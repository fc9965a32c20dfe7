"""The one place that decides what clipping becomes, and says so in one line."""

from dataclasses import dataclass

from torchtitan.config.layout import Layout
from torchtitan.config.schema import TrainingConfig
from torchtitan.optim.groups import ParamGroups


@dataclass(frozen=True)
class Clipping:
    route: str
    implementation: str
    in_backward: bool
    frees_gradients: bool
    can_undo: bool
    description: str
    is_warning: bool = False
    gain: str = ""  # of stepping in backward


def why_no_undo(groups: ParamGroups, master_dtype: str) -> str | None:
    if master_dtype != "float32":
        return f"{master_dtype} master weights round an update too coarsely to undo it"
    return next(filter(None, (group.rule.why_no_undo(group.options) for group in groups.all)), None)


def decide_clipping(groups: ParamGroups, training: TrainingConfig, layout: Layout) -> Clipping:
    optimizer = groups.config
    by_norm = f"to a whole-model {training.norm_type:g}-norm of {training.max_norm:g}"
    if not training.max_norm:
        by_norm = "none, as training.max_norm is 0"
    implementation, changes = optimizer.implementation, []
    if implementation != "fused" and "bfloat16" in (training.dtype, optimizer.state_dtype):
        changes.append(f"fused in place of {implementation}, as bfloat16 is updated through float32")
        implementation = "fused"
    if not optimizer.early_step_in_backward:
        description = f"{by_norm}, after backward{''.join(f' ({change})' for change in changes)}"
        return Clipping("deferred", implementation, False, False, False, description, bool(changes))

    route = optimizer.early_step_clipping
    obstacle = why_no_undo(groups, training.dtype)
    if route not in ("exact", "deferred", "off") and not training.max_norm:
        changes.append(f"rerouted from {route}, because training.max_norm = 0 turns clipping off")
        route = "off"
    elif route == "exact" and obstacle:
        changes.append(f"rerouted from exact, because {obstacle}")
        route = "deferred"
    if route != "deferred" and implementation != "fused":
        changes.append(f"fused in place of {implementation}, which cannot decline an update on the device")
        implementation = "fused"

    start = "deferred" if obstacle else "exact"
    rule = {
        "exact": f"{by_norm}, the same update as when stepping after backward",
        "deferred": f"{by_norm}, with the update after backward",
        "value": f"each element to ± {optimizer.clip_value:g}, in place of training.max_norm",
        "running": f"about {by_norm}, judged by the gradients so far; the result depends on the layout",
        "median": f"about {by_norm}, judged by the last {optimizer.clip_window} steps, after one {start} step",
        "adaptive": f"each tensor by its own history, after {optimizer.clip_warmup} {start} steps {by_norm}",
        "off": "NO CLIPPING, so a spike goes straight into the weights",
    }.get(route, "by the route's own rule")
    frees = layout.pipeline == layout.accumulation_steps == 1 and not training.enable_cpu_offload
    gain = _gain(route, frees, training, layout)
    if optimizer.early_step_clipping == "deferred":
        gain += "; the route exact frees them"
    description = f"route {route}{''.join(f' ({change})' for change in changes)}: {rule}. Gain: {gain}"
    is_warning = bool(changes) or route == "off"
    return Clipping(route, implementation, True, frees, obstacle is None, description, is_warning, gain)


def _gain(route: str, frees: bool, training: TrainingConfig, layout: Layout) -> str:
    if route == "deferred":
        return "nothing, as every gradient is kept"
    if frees:
        cost = "; a step that clips runs twice" if route == "exact" else ""
        return f"memory, as each gradient is freed at once, unless activations set the peak (see the estimate){cost}"
    if training.enable_cpu_offload:
        return "overlap, as a worker thread steps while backward goes on; no memory, as the gradients are on the host"
    if layout.pipeline > 1:
        return (
            "overlap, as each stage steps in the pipeline's bubble; no memory, as a pipeline adds up its microbatches' "
            "gradients. Only a layout without one frees them"
        )
    rows = layout.global_batch_size // layout.data
    return f"nothing, as accumulation keeps every gradient. training.local_batch_size = {rows} would free them"
