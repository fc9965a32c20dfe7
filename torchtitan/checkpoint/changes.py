# TRANSITIONAL
from torchtitan.checkpoint.compatibility import compatibility_errors as refusals  # noqa: F401
