# TRANSITIONAL
from torchtitan.optim.clipping.routes import Clipping as Clipping
from torchtitan.optim.clipping.routes import decide_clipping as decide_clipping
