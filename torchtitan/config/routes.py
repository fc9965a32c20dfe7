"""What each clipping route can do. Imports no torch.

A route is a way to clip gradients when the optimizer steps in backward; `optim/clipping/` implements them. Their traits
are declared here, so that the config checks and the estimator can ask about a route without comparing its name.
"""

from dataclasses import dataclass

from torchtitan.utils.plugins import Registry


@dataclass(frozen=True)
class RouteTraits:
    """The defaults describe a one-pass route, and apply to a user's route unless its class sets `traits`."""

    # It updates each weight during backward and then drops the gradient, which frees it where the layout allows.
    frees_gradients: bool = True
    # It undoes its updates when a step turns out to need clipping, and replays the step if the gradients were freed.
    replays: bool = False
    # It can leave every weight unchanged once the global norm is known, as training.spike_sigma requires.
    can_skip_step: bool = False
    clips: bool = True
    # It scales gradients by a factor that it computes from training.max_norm.
    scales_by_norm: bool = True
    # The keys of [optimizer] that only this route reads.
    own_keys: tuple[str, ...] = ()
    # For the log. {to_max_norm} says which norm is clipped to what, {warmup_route} names the route that runs until this
    # one has a history, and {optimizer} is the config section.
    description: str = "by the route's own rule"


# register_route adds to this.
ROUTE_TRAITS = Registry(
    "clipping route",
    {
        "exact": RouteTraits(
            replays=True,
            can_skip_step=True,
            description="{to_max_norm}, the same update as when stepping after backward",
        ),
        "deferred": RouteTraits(
            frees_gradients=False,
            can_skip_step=True,
            description="{to_max_norm}, with the update after backward",
        ),
        "value": RouteTraits(
            scales_by_norm=False,
            own_keys=("clip_value",),
            description="each element to ± {optimizer.clip_value:g}, in place of training.max_norm",
        ),
        "running": RouteTraits(
            description="about {to_max_norm}, estimated from the gradients so far; the result depends on the layout",
        ),
        "median": RouteTraits(
            own_keys=("clip_window",),
            description="about {to_max_norm}, estimated from the last {optimizer.clip_window} steps, "
            "after one {warmup_route} step",
        ),
        "adaptive": RouteTraits(
            own_keys=("clip_warmup",),
            description="each tensor by its own history, after {optimizer.clip_warmup} {warmup_route} steps "
            "{to_max_norm}",
        ),
        "off": RouteTraits(
            clips=False,
            scales_by_norm=False,
            description="NO CLIPPING, so a spike goes straight into the weights",
        ),
    },
)
