"""Process groups."""

from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d


def set_timeout(group: dist.ProcessGroup | None, seconds: float) -> None:
    setter = getattr(dist, "set_timeout", None) or distributed_c10d._set_pg_timeout
    setter(timedelta(seconds=seconds), group)
