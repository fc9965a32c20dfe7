"""How this process finds the job's other ranks."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from torchtitan.config.schema import CommConfig
from torchtitan.distributed.device import allow_shared_gpus, claim_device, collective_backend
from torchtitan.distributed.flight_recorder import arm_flight_recorder
from torchtitan.distributed.machine import descriptor_problem
from torchtitan.distributed.ranks import LAUNCH_FOLDER, Ranks, use_loopback_only
from torchtitan.distributed.roll_call import any_share_a_gpu, problems, roll_call
from torchtitan.errors import refuse
from torchtitan.utils.log import logger

_job_store: list[dist.Store] = []  # kept until the process ends, as rank 0 may be its server
_run_numbers = itertools.count()


@contextmanager
def process_group(ranks: Ranks, comm: CommConfig, dump_folder: Path) -> Iterator[torch.device]:
    """Join the job's default group, unless the caller has already, and yield this rank's device."""
    device = claim_device(ranks)
    if dist.is_initialized():
        yield device
        return
    if device.type == "cuda" and ranks.world_size > 1:
        arm_flight_recorder(comm, dump_folder)
    if problem := descriptor_problem(ranks.world_size):
        logger.warning(problem)
    store = _store(ranks, comm)
    if ranks.world_size > 1:
        answers = roll_call(store, ranks, device, comm.init_timeout_seconds)
        refuse(problems(answers))
        if any_share_a_gpu(answers):
            allow_shared_gpus(ranks.rank)
    dist.init_process_group(
        collective_backend(device),
        store=store,
        rank=ranks.rank,
        world_size=ranks.world_size,
        timeout=timedelta(seconds=comm.init_timeout_seconds),
    )
    try:
        yield device
    except BaseException:
        # Peers may be stuck in a collective, and a shutdown would wait for them.
        if ranks.world_size == 1:
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def local_store(ranks: Ranks) -> dist.Store | None:
    """The rendezvous store of a lone rank, or of our launcher's. None where the ranks meet at MASTER_ADDR."""
    if ranks.world_size == 1:
        return dist.HashStore()
    if LAUNCH_FOLDER in os.environ:
        return dist.FileStore(str(Path(os.environ[LAUNCH_FOLDER], "rendezvous")), ranks.world_size)
    return None


def _store(ranks: Ranks, comm: CommConfig) -> dist.Store:
    """Each run of a job has keys of its own in one store, so that none finds an earlier run's addresses."""
    if ranks.local_size == ranks.world_size:
        use_loopback_only()
    if ranks.world_size == 1:
        return dist.HashStore()
    if not _job_store:
        timeout = timedelta(seconds=comm.init_timeout_seconds)
        store = local_store(ranks)
        _job_store.append(next(dist.rendezvous("env://", timeout=timeout))[0] if store is None else store)
    return dist.PrefixStore(f"run-{next(_run_numbers)}", _job_store[0])
