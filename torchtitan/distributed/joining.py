# TRANSITIONAL
from torchtitan.distributed.startup import process_group as process_group
