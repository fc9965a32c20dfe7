# TRANSITIONAL
from torchtitan.utils.plugins import import_custom as import_custom
