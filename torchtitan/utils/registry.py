# TRANSITIONAL
from torchtitan.utils.plugins import Registry as Registry
