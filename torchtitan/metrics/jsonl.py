# TRANSITIONAL
from torchtitan.metrics.sinks import JsonLinesSink as JsonLinesSink
from torchtitan.metrics.sinks import has_validation as has_validation
from torchtitan.metrics.sinks import rewind as rewind
