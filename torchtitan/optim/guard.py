"""The one place that decides what clipping becomes, and says so in one line. Imports no torch."""

from dataclasses import dataclass

from torchtitan.config.layout import Layout
from torchtitan.config.schema import OptimizerConfig, TrainingConfig

# Undoing an update divides by both betas and by 1 − lr × weight_decay, and needs β1² < β2.
MIN_BETA = 0.1
MAX_BETA_RATIO = 0.995
MAX_DECAY_PER_STEP = 0.5


@dataclass(frozen=True)
class Clipping:
    route: str
    implementation: str
    in_backward: bool
    frees_gradients: bool
    can_undo: bool
    description: str
    is_warning: bool = False


def why_not_invertible(optimizer: OptimizerConfig, master_dtype: str) -> str | None:
    if master_dtype != "float32":
        return f"{master_dtype} master weights round an update too coarsely to undo it"
    if min(optimizer.beta1, optimizer.beta2) < MIN_BETA:
        return f"an update with a beta under {MIN_BETA} cannot be undone safely"
    if optimizer.beta1**2 > MAX_BETA_RATIO * optimizer.beta2:
        return f"an update with beta1² over {MAX_BETA_RATIO} × beta2 cannot be undone safely"
    decays = [
        (optimizer.lr if group.lr is None else group.lr)
        * (optimizer.weight_decay if group.weight_decay is None else group.weight_decay)
        for group in optimizer.param_groups
    ]
    if optimizer.name == "AdamW" and max([optimizer.lr * optimizer.weight_decay, *decays]) > MAX_DECAY_PER_STEP:
        return f"an update with lr × weight_decay over {MAX_DECAY_PER_STEP} cannot be undone safely"
    return None


def decide_clipping(optimizer: OptimizerConfig, training: TrainingConfig, layout: Layout) -> Clipping:
    by_norm = f"to a whole-model {training.norm_type:g}-norm of {training.max_norm:g}"
    if not training.max_norm:
        by_norm = "none, as training.max_norm is 0"
    if not optimizer.early_step_in_backward:
        return Clipping("deferred", optimizer.implementation, False, False, False, f"{by_norm}, after backward")

    route = optimizer.early_step_clipping
    obstacle = why_not_invertible(optimizer, training.dtype)
    changes = []
    if route not in ("exact", "deferred", "off") and not training.max_norm:
        changes.append(f"rerouted from {route}, because training.max_norm = 0 turns clipping off")
        route = "off"
    elif route == "exact" and obstacle:
        changes.append(f"rerouted from exact, because {obstacle}")
        route = "deferred"
    implementation = optimizer.implementation
    if route != "deferred" and implementation != "fused":
        changes.append(f"fused in place of {implementation}, which cannot decline an update on the device")
        implementation = "fused"

    start = "deferred" if obstacle else "exact"
    rule = {
        "exact": f"{by_norm}, the same update as without early stepping",
        "deferred": f"{by_norm}, with the update after backward",
        "value": f"each element to ± {optimizer.clip_value:g}, in place of training.max_norm",
        "running": f"about {by_norm}, judged by the gradients so far; the result depends on the layout",
        "median": f"about {by_norm}, judged by the last {optimizer.clip_window} steps, after one {start} step",
        "adaptive": f"each tensor by its own history, after {optimizer.clip_warmup} {start} steps {by_norm}",
        "off": "NO CLIPPING, so a spike goes straight into the weights",
    }.get(route, "by the route's own rule")
    frees = layout.pipeline == layout.accumulation_steps == 1 and not training.enable_cpu_offload
    gain = _gain(route, frees, training, layout)
    description = f"route {route}{''.join(f' ({change})' for change in changes)}: {rule}. Gain: {gain}"
    is_warning = bool(changes) or route == "off"
    return Clipping(route, implementation, True, frees, obstacle is None, description, is_warning)


def _gain(route: str, frees: bool, training: TrainingConfig, layout: Layout) -> str:
    if route == "deferred":
        return "nothing, as every gradient is kept"
    if frees:
        cost = "; a step that clips runs twice" if route == "exact" else ""
        return f"memory, as each gradient is freed at once{cost}"
    if training.enable_cpu_offload:
        return "overlap, as a worker thread steps while backward goes on"
    if layout.pipeline > 1:
        return "overlap, as each stage steps in the pipeline's bubble; no memory is saved"
    return "nothing, as accumulation keeps every gradient"
