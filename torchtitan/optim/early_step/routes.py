"""The routes that `optimizer.early_step_clipping` can name."""

from torchtitan.optim.early_step.exact import Exact
from torchtitan.optim.early_step.one_pass import Adaptive, Median, Off, Running, Value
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
