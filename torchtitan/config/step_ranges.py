# TRANSITIONAL
from torchtitan.config.parsing import step_range as step_range
