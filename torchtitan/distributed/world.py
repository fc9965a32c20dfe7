"""The job's ranks, the meshes that they form, and the few collectives that the trainer itself needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from torchtitan._compat.collectives import gather_stacked
from torchtitan._compat.process_groups import set_timeout
from torchtitan.config.layout import Layout
from torchtitan.config.schema import CommConfig
from torchtitan.distributed.host import HostGroup
from torchtitan.errors import UserError

_INIT, _TRAIN = "init_timeout_seconds", "train_timeout_seconds"
_why_no_collectives: ContextVar[str | None] = ContextVar("why_no_collectives", default=None)


@contextmanager
def without_collectives(reason: str) -> Iterator[None]:
    """Make this thread's World.gather and World.sum raise, where they would hang or pair the wrong calls."""
    token = _why_no_collectives.set(reason)
    try:
        yield
    finally:
        _why_no_collectives.reset(token)


class World:
    """The device mesh and process groups. Making one is collective, so all ranks first use it at the same point."""

    def __init__(self, layout: Layout, device: torch.device, comm: CommConfig) -> None:
        self.layout, self.device, self.comm = layout, device, comm
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.mesh = init_device_mesh(
            device.type,
            (layout.pipeline, layout.replicate, layout.weight_shards, layout.tensor),
            mesh_dim_names=("pipeline", "replicate", "shard", "tensor"),
        )
        self._groups = [dist.group.WORLD, *self.mesh.get_all_groups()]
        self._set_timeouts(_INIT)
        self._grid = np.arange(self.size).reshape(layout.pipeline, -1)
        self.pipeline_rank = self.rank // self._grid.shape[1]
        self.data_rank = self.rank // (layout.context * layout.tensor) % layout.data
        self.host = HostGroup(comm.file_timeout_seconds)
        self.context_mesh = self._make_context_mesh() if layout.context > 1 else None

    def _make_context_mesh(self) -> DeviceMesh:
        shape = (self.layout.pipeline * self.layout.data, self.layout.context, self.layout.tensor)
        mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("rows", "context", "heads"))
        self._adopt(mesh.get_group("context"))
        return mesh["context"]

    @cached_property
    def expert_mesh(self) -> DeviceMesh:
        """The same ranks in the same order as `mesh`, as the experts' weights see them."""
        layout, names = self.layout, ("pipeline", "replicate", "shard", "expert")
        shape = (layout.pipeline, layout.replicate, layout.expert_shards, layout.expert)
        mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=names)
        for group in mesh.get_all_groups():
            self._adopt(group)
        return mesh

    @cached_property
    def stage_group(self) -> dist.ProcessGroup:
        """The ranks that hold shards of the same weights."""
        return self._adopt(dist.new_subgroups_by_enumeration(self._grid.tolist())[0])

    def pair_group(self, first: int, second: int) -> dist.ProcessGroup | None:
        """Joins each rank at one place in the pipeline with its peer at another; None on other ranks."""
        group = dist.new_subgroups_by_enumeration(self._grid[[first, second]].T.tolist())[0]
        return self._adopt(group) if self.pipeline_rank in (first, second) else None

    def _adopt(self, group: dist.ProcessGroup) -> dist.ProcessGroup:
        set_timeout(group, self.comm.init_timeout_seconds)
        self._groups.append(group)
        return group

    def timeout(self) -> tuple[str, int]:
        """The key that limits a wait for other ranks just now, and its value."""
        return f"comm.{self._timeout_key}", getattr(self.comm, self._timeout_key)

    def _set_timeouts(self, key: str) -> None:
        self._timeout_key = key
        for group in self._groups:
            set_timeout(group, getattr(self.comm, key))

    def shorten_timeouts(self) -> None:
        """Switch to the training timeout: compiling and connecting are over, so a long wait now means a hang."""
        if self._timeout_key != _TRAIN:
            self._set_timeouts(_TRAIN)

    @contextmanager
    def with_init_timeout(self) -> Iterator[None]:
        """Allow the longer timeout, for work that may compile or connect anew."""
        before = self._timeout_key
        self._set_timeouts(max(before, _INIT, key=lambda key: getattr(self.comm, key)))
        yield
        self._set_timeouts(before)

    def gather(self, values: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
        """Every rank's values, stacked. All ranks then reduce the same numbers in the same order."""
        if reason := _why_no_collectives.get():
            raise UserError(reason)
        return gather_stacked(values, group)

    def sum(self, values: Tensor) -> Tensor:
        return self.gather(values).sum(0)

    def all_reduce(self, values: Tensor) -> Tensor:
        """Sums in place. Unlike with `sum`, the traffic does not grow with the number of ranks."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def read(self, values: Tensor) -> list[float]:
        """Bring values to the host. A dry run, whose tensors have none, overrides this."""
        return values.tolist()
