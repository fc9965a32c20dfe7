# TRANSITIONAL
from torchtitan.checkpoint.nested_state import checksum, flatten_value, read_values  # noqa: F401
