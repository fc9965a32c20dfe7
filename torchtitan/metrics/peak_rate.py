# TRANSITIONAL
from torchtitan.metrics.reporter import known_rate as known_rate
from torchtitan.metrics.reporter import measure_peak_flops, peak_flops

measured_rate = measure_peak_flops
peak_rate = peak_flops
