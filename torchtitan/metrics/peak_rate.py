# TRANSITIONAL
from torchtitan.metrics.reporter import known_rate as known_rate
