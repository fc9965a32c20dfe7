# TRANSITIONAL
from torchtitan._compat.process_groups import gather_stacked as gather_stacked
