# TRANSITIONAL
from torchtitan.data.files.parsers import json_lines, json_values
from torchtitan.data.files.rows import BadRow as BrokenRow

__all__ = ["BrokenRow", "json_lines", "json_values"]
