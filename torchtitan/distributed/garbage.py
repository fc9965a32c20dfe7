# TRANSITIONAL
from torchtitan.distributed.device import collecting_every as collecting_every
