"""The job's ranks, the meshes that they form, and the few collectives that the trainer itself needs."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from torchtitan._compat.cuda import flight_recorder_environment
from torchtitan._compat.process_groups import set_timeout
from torchtitan.config.layout import Layout
from torchtitan.config.schema import CommConfig
from torchtitan.distributed.device import claim_device, collective_backend
from torchtitan.distributed.ranks import LAUNCH_FOLDER, Ranks, use_loopback_only
from torchtitan.errors import JobError

T = TypeVar("T")

# Ranks can be far apart while some read or write files. A dead peer is noticed at once regardless.
_FILE_WORK_TIMEOUT = timedelta(hours=2)


@contextmanager
def process_group(ranks: Ranks, comm: CommConfig, dump_folder: Path) -> Iterator[torch.device]:
    """Join the job's default group, unless the caller has already, and yield this rank's device."""
    device = claim_device(ranks)
    if dist.is_initialized():
        yield device
        return
    if device.type == "cuda" and ranks.world_size > 1:
        _arm_flight_recorder(comm, dump_folder / comm.save_traces_folder)
    dist.init_process_group(
        collective_backend(device),
        store=_store(ranks, comm),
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


def _arm_flight_recorder(comm: CommConfig, folder: Path) -> None:
    with suppress(OSError):  # an unwritable dump folder is reported when the outputs are claimed
        folder.mkdir(parents=True, exist_ok=True)
    for name, value in flight_recorder_environment(comm.trace_buf_size, folder / comm.save_traces_file_prefix).items():
        os.environ.setdefault(name, value)


def _store(ranks: Ranks, comm: CommConfig) -> dist.Store:
    if ranks.local_size == ranks.world_size:
        use_loopback_only()
    if ranks.world_size == 1:
        return dist.HashStore()
    if LAUNCH_FOLDER in os.environ:
        return dist.FileStore(str(Path(os.environ[LAUNCH_FOLDER], "rendezvous")), ranks.world_size)
    store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=comm.init_timeout_seconds)))
    return store


class World:
    """Making a group is collective, so all ranks must first use each group at the same point."""

    def __init__(self, layout: Layout, device: torch.device, comm: CommConfig) -> None:
        self.layout, self.device, self.comm = layout, device, comm
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.mesh = init_device_mesh(
            device.type,
            (layout.pipeline, layout.replicate, layout.weight_shards, layout.tensor),
            mesh_dim_names=("pipeline", "replicate", "shard", "tensor"),
        )
        self._groups = [dist.group.WORLD, *self.mesh.get_all_groups()]
        self._set_timeouts(comm.init_timeout_seconds)
        self._grid = np.arange(self.size).reshape(layout.pipeline, -1)
        self.pipeline_rank = self.rank // self._grid.shape[1]
        self.data_rank = self.rank // (layout.context * layout.tensor) % layout.data
        self.host = HostGroup()
        self.context_mesh = self._make_context_mesh() if layout.context > 1 else None

    def _make_context_mesh(self) -> DeviceMesh:
        shape = (self.layout.pipeline * self.layout.data, self.layout.context, self.layout.tensor)
        mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("rows", "context", "heads"))
        self._adopt(mesh.get_group("context"))
        return mesh["context"]

    @cached_property
    def stage_group(self) -> dist.ProcessGroup:
        """The ranks that hold pieces of the same weights."""
        return self._adopt(dist.new_subgroups_by_enumeration(self._grid.tolist())[0])

    def pair_group(self, first: int, second: int) -> dist.ProcessGroup | None:
        """Joins each rank at one place in the pipeline with its peer at another; None on other ranks."""
        group = dist.new_subgroups_by_enumeration(self._grid[[first, second]].T.tolist())[0]
        return self._adopt(group) if self.pipeline_rank in (first, second) else None

    def _adopt(self, group: dist.ProcessGroup) -> dist.ProcessGroup:
        set_timeout(group, self.comm.init_timeout_seconds)
        self._groups.append(group)
        return group

    def _set_timeouts(self, seconds: int) -> None:
        self._timeout = seconds
        for group in self._groups:
            set_timeout(group, seconds)

    def shorten_timeouts(self) -> None:
        """Compiling and connecting are over after the first step, so a long wait now means a hang."""
        self._set_timeouts(self.comm.train_timeout_seconds)

    @contextmanager
    def patiently(self) -> Iterator[None]:
        """For work that may compile or connect anew."""
        before = self._timeout
        self._set_timeouts(max(before, self.comm.init_timeout_seconds))
        yield
        self._set_timeouts(before)

    def gather(self, values: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
        """Every rank's values, stacked. All ranks then reduce the same numbers in the same order."""
        size = dist.get_world_size(group)
        if size == 1:
            return values[None]
        gathered = values.new_empty(size, values.numel())
        dist.all_gather(list(gathered), values.flatten(), group)
        return gathered.view(size, *values.shape)

    def sum(self, values: Tensor) -> Tensor:
        return self.gather(values).sum(0)


class HostGroup:
    """All ranks, for Python objects. Each thread that communicates needs one of its own."""

    def __init__(self) -> None:
        is_alone = dist.get_backend() == "fake"  # a dry run has no peers
        self.rank, self.size = (0, 1) if is_alone else (dist.get_rank(), dist.get_world_size())
        self.group = None if is_alone else dist.new_group(backend="gloo", timeout=_FILE_WORK_TIMEOUT)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def on_all(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If the work fails on one rank, all ranks raise that error."""
        outcome: T | Exception
        try:
            outcome = work()
        except (JobError, OSError) as error:
            outcome = error
        results = []
        for result in self.gather(outcome):
            if isinstance(result, Exception):
                raise result
            results.append(result)
        return results

    def on_first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all ranks get its result or its error."""
        result: Any = self.on_all(lambda: work() if self.rank == 0 else None)[0]
        return result
