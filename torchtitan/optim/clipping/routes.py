"""The registry of clipping routes, and the one place that decides which route a run uses."""

from dataclasses import dataclass

from torchtitan.config.layout import Layout
from torchtitan.config.routes import ROUTE_TRAITS, RouteTraits
from torchtitan.config.schema import TrainingConfig
from torchtitan.errors import UserError
from torchtitan.optim.clipping.exact import Exact
from torchtitan.optim.clipping.one_pass import Adaptive, Median, Off, Running, Value
from torchtitan.optim.groups import ParamGroups
from torchtitan.optim.route import Deferred, Route
from torchtitan.utils.plugins import Registry

ROUTES: Registry[type[Route]] = Registry(
    "clipping route",
    {
        "exact": Exact,
        "deferred": Deferred,
        "value": Value,
        "running": Running,
        "median": Median,
        "adaptive": Adaptive,
        "off": Off,
    },
)


def register_route(name: str, route: type[Route]) -> None:
    """Lets `optimizer.early_step_clipping` name a subclass of `OnePass` or `Route`."""
    if not (isinstance(route, type) and issubclass(route, Route)):
        raise UserError(f"register_route takes a subclass of OnePass or of Route, not {route!r}.")
    ROUTES.register(name, route)
    ROUTE_TRAITS.register(name, route.traits)


@dataclass(frozen=True)
class Clipping:
    """How a run clips. The route and the implementation differ from the configured ones if those cannot work."""

    route: str
    implementation: str  # of Adam: fused, foreach or for-loop
    in_backward: bool  # the executor reports each gradient during backward, and not after it
    frees_gradients: bool  # the route drops each gradient at once, and nothing else keeps it in memory
    can_undo: bool  # every update rule of the run has a safe inverse
    description: str  # one line for the log, with the reason for any change
    is_warning: bool = False
    gain: str = ""  # what stepping in backward gains in this layout
    frees_without_accumulation: bool = False  # `frees_gradients`, for a step of a single local batch

    @property
    def traits(self) -> RouteTraits:
        return ROUTE_TRAITS[self.route]

    @property
    def updates_in_backward(self) -> bool:
        return self.traits.frees_gradients

    @property
    def replays(self) -> bool:
        """Whether a step that clips, or is skipped, runs forward and backward twice."""
        return self.traits.replays and self.frees_gradients


def decide_clipping(groups: ParamGroups, training: TrainingConfig, layout: Layout) -> Clipping:
    optimizer = groups.config
    implementation = optimizer.implementation
    changes = []
    if implementation != "fused" and "bfloat16" in (training.dtype, optimizer.state_dtype):
        changes.append(f"fused in place of {implementation}, as bfloat16 is updated through float32")
        implementation = "fused"

    if not optimizer.early_step_in_backward:
        return Clipping(
            "deferred",
            implementation,
            in_backward=False,
            frees_gradients=False,
            can_undo=False,
            description=f"{_describe_max_norm(training)}, after backward{_in_parentheses(changes)}",
            is_warning=bool(changes),
        )

    route = optimizer.early_step_clipping
    requested = ROUTE_TRAITS[route]
    undo_obstacle = why_no_undo(groups, training.dtype)
    # A route that can skip a step still has work to do without clipping: it skips spikes and non-finite steps.
    if not training.max_norm and requested.clips and not requested.can_skip_step:
        changes.append(f"rerouted from {route}, because training.max_norm = 0 turns clipping off")
        route = "off"
    elif requested.replays and undo_obstacle:
        changes.append(f"rerouted from {route}, because {undo_obstacle}")
        route = "deferred"
    traits = ROUTE_TRAITS[route]
    if traits.frees_gradients and implementation != "fused":
        changes.append(f"fused in place of {implementation}, which cannot skip an update without a host sync")
        implementation = "fused"

    # Pipelines and gradient accumulation keep gradients between microbatches, and offload keeps them on the host.
    frees_without_accumulation = traits.frees_gradients and layout.pipeline == 1 and not training.enable_cpu_offload
    frees_gradients = frees_without_accumulation and layout.accumulation_steps == 1
    gain = _describe_gain(traits, frees_gradients, training, layout)
    if not requested.frees_gradients:
        gain += "; the route exact frees them"
    rule = traits.description.format(
        to_max_norm=_describe_max_norm(training),
        warmup_route="deferred" if undo_obstacle else "exact",
        optimizer=optimizer,
    )
    return Clipping(
        route,
        implementation,
        in_backward=True,
        frees_gradients=frees_gradients,
        can_undo=undo_obstacle is None,
        description=f"route {route}{_in_parentheses(changes)}: {rule}. Gain: {gain}",
        is_warning=bool(changes) or not traits.clips,
        gain=gain,
        frees_without_accumulation=frees_without_accumulation,
    )


def why_no_undo(groups: ParamGroups, master_dtype: str) -> str | None:
    """The first reason why this run's updates cannot be undone, or None if they all can."""
    if master_dtype != "float32":
        return f"{master_dtype} master weights round an update too coarsely to undo it"
    for group in groups.all:
        if reason := group.rule.why_no_undo(group.options):
            return reason
    return None


def _describe_max_norm(training: TrainingConfig) -> str:
    if not training.max_norm:
        return "none, as training.max_norm is 0"
    return f"to a whole-model {training.norm_type:g}-norm of {training.max_norm:g}"


def _in_parentheses(changes: list[str]) -> str:
    return "".join(f" ({change})" for change in changes)


def _describe_gain(traits: RouteTraits, frees_gradients: bool, training: TrainingConfig, layout: Layout) -> str:
    if not traits.frees_gradients:
        return "nothing, as every gradient is kept"
    if frees_gradients:
        cost = "; a step that clips runs twice" if traits.replays else ""
        return f"memory, as each gradient is freed at once, unless activations set the peak (see the estimate){cost}"
    if training.enable_cpu_offload:
        return "overlap, as a worker thread steps during backward; no memory, as the gradients are on the host"
    if layout.pipeline > 1:
        return (
            "overlap, as each stage steps in the pipeline's bubble; no memory, as a pipeline accumulates its "
            "microbatches' gradients. Only a layout without a pipeline frees them"
        )
    if training.batch_schedule:
        return "nothing in the steps that accumulate, as they keep every gradient"
    batch_size = layout.global_batch_size // layout.data
    return f"nothing, as accumulation keeps every gradient. training.local_batch_size = {batch_size} would free them"
