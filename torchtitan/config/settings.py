# TRANSITIONAL
from torchtitan.config.parsing import flatten as flatten
from torchtitan.config.parsing import read_flags as read_flags
from torchtitan.config.parsing import read_table as read_table
