# TRANSITIONAL
from torchtitan.config.parsing import why_not_a_path as why_not_a_path
