# TRANSITIONAL
from torchtitan.checkpoint.start import ONE_TIME_KEYS, without_one_time_keys  # noqa: F401
