# TRANSITIONAL
from torchtitan.optim.norm import LayerNorms as LayerNorms
