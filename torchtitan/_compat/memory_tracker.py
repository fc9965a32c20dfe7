# TRANSITIONAL
from torchtitan._compat.tracing import MemoryTracker as MemoryTracker
from torchtitan._compat.tracing import tracking_memory as tracking_memory
