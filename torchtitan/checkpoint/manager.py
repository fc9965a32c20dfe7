# TRANSITIONAL
from torchtitan.checkpoint.compatibility import check_start  # noqa: F401
