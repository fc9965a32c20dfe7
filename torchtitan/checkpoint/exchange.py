# TRANSITIONAL
from torchtitan.distributed.host import HostGroup

Alone = HostGroup.single_process
