# TRANSITIONAL
from torchtitan.config.checks import idle_options as idle_options
