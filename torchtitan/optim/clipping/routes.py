"""The routes that `optimizer.early_step_clipping` can name."""

from torchtitan.config.schema import CLIPPING_ROUTES
from torchtitan.errors import UserError
from torchtitan.optim.clipping.exact import Exact
from torchtitan.optim.clipping.one_pass import Adaptive, Median, Off, Running, Value
from torchtitan.optim.route import Deferred, Route

ROUTES: dict[str, type[Route]] = {
    "exact": Exact,
    "deferred": Deferred,
    "value": Value,
    "running": Running,
    "median": Median,
    "adaptive": Adaptive,
    "off": Off,
}


def register_route(name: str, route: type[Route]) -> None:
    if name in ROUTES:
        raise UserError(f"There is a clipping route named {name} already.")
    ROUTES[name] = route
    CLIPPING_ROUTES.append(name)
