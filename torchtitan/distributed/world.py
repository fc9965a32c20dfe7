"""The job's device meshes and process groups, their timeouts, and the collectives that the trainer itself needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from torchtitan._compat.process_groups import all_gather_stacked, set_timeout
from torchtitan.config.layout import Layout
from torchtitan.config.schema import CommConfig
from torchtitan.distributed.host import HostGroup
from torchtitan.errors import UserError

_INIT_TIMEOUT = "init_timeout_seconds"
_TRAIN_TIMEOUT = "train_timeout_seconds"
_why_collectives_are_forbidden: ContextVar[str | None] = ContextVar("why_collectives_are_forbidden", default=None)


@contextmanager
def forbid_collectives(reason: str) -> Iterator[None]:
    """Makes `World.gather` and `World.sum` raise on this thread, in code where they would hang or be mismatched."""
    token = _why_collectives_are_forbidden.set(reason)
    try:
        yield
    finally:
        _why_collectives_are_forbidden.reset(token)


class World:
    """The device meshes and process groups of a job.

    `mesh` has the dimensions (pipeline, replicate, shard, tensor). FSDP shards weights over "shard", which covers both
    sharded data parallelism and context parallelism.

    Creating a process group is collective. Some are created lazily, so all ranks must first use them at the same point.
    """

    def __init__(self, layout: Layout, device: torch.device, comm: CommConfig) -> None:
        self.layout = layout
        self.device = device
        self.comm = comm
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.mesh = init_device_mesh(
            device.type,
            (layout.pipeline, layout.replicate, layout.weight_shards, layout.tensor),
            mesh_dim_names=("pipeline", "replicate", "shard", "tensor"),
        )
        self._groups = [dist.group.WORLD, *self.mesh.get_all_groups()]
        self._set_timeouts(_INIT_TIMEOUT)
        self._ranks_by_stage = np.arange(self.size).reshape(layout.pipeline, -1)  # [pipeline, ranks per stage]
        self.pipeline_rank = self.rank // self._ranks_by_stage.shape[1]
        self.data_rank = self.rank // (layout.context * layout.tensor) % layout.data
        self.host = HostGroup(comm.file_timeout_seconds)
        self._other_meshes: dict[tuple[tuple[str, int], ...], DeviceMesh] = {}
        self.context_mesh: DeviceMesh | None = None
        if layout.context > 1:
            mesh = self.mesh_with(rows=layout.pipeline * layout.data, context=layout.context, heads=layout.tensor)
            self.context_mesh = mesh["context"]

    def mesh_with(self, **sizes: int) -> DeviceMesh:
        """Returns a mesh with these named dimensions, over the same ranks in the same order as `mesh`. It is cached."""
        key = tuple(sizes.items())
        if key not in self._other_meshes:
            mesh = init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
            for group in mesh.get_all_groups():
                self._track(group)
            self._other_meshes[key] = mesh
        return self._other_meshes[key]

    @cached_property
    def stage_group(self) -> dist.ProcessGroup:
        """The ranks with this rank's pipeline rank, which hold shards of the same weights."""
        group, _ = dist.new_subgroups_by_enumeration(self._ranks_by_stage.tolist())
        return self._track(group)

    def pair_group(self, first: int, second: int) -> dist.ProcessGroup | None:
        """A group of this rank and its counterpart, if one has pipeline rank `first` and one `second`. Else None."""
        pairs = self._ranks_by_stage[[first, second]].T  # [ranks per stage, 2]
        group, _ = dist.new_subgroups_by_enumeration(pairs.tolist())
        return self._track(group) if self.pipeline_rank in (first, second) else None

    def _track(self, group: dist.ProcessGroup) -> dist.ProcessGroup:
        """Gives a new group the init timeout, and includes it in later changes of the timeout."""
        set_timeout(group, self.comm.init_timeout_seconds)
        self._groups.append(group)
        return group

    def timeout(self) -> tuple[str, int]:
        """Returns the config key of the timeout that currently applies, and its value."""
        return f"comm.{self._timeout_key}", getattr(self.comm, self._timeout_key)

    def _set_timeouts(self, key: str) -> None:
        self._timeout_key = key
        for group in self._groups:
            set_timeout(group, getattr(self.comm, key))

    def shorten_timeouts(self) -> None:
        """Switches to the training timeout. Once compiling and connecting are done, a long wait means a hang."""
        if self._timeout_key != _TRAIN_TIMEOUT:
            self._set_timeouts(_TRAIN_TIMEOUT)

    @contextmanager
    def with_init_timeout(self) -> Iterator[None]:
        """Applies the init timeout, if it is the longer one, to work that may compile or connect again."""
        previous_key = self._timeout_key
        self._set_timeouts(max(previous_key, _INIT_TIMEOUT, key=lambda key: getattr(self.comm, key)))
        yield
        # No `finally`: after an error, `timeout()` must still return the timeout that applied, for the message.
        self._set_timeouts(previous_key)

    def gather(self, values: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
        """All-gathers `values` into a tensor of shape [ranks, *values.shape]."""
        if reason := _why_collectives_are_forbidden.get():
            raise UserError(reason)
        return all_gather_stacked(values, group)

    def sum(self, values: Tensor) -> Tensor:
        """Sums over all ranks. Every rank adds the same numbers in the same order, so all get the same bits."""
        return self.gather(values).sum(0)

    def all_reduce(self, values: Tensor) -> Tensor:
        """Sums over all ranks in place. Unlike with `sum`, the traffic does not grow with the number of ranks."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def read(self, values: Tensor) -> list[float]:
        """Copies values to the host, which waits for the device. A dry run overrides this, as it has fake tensors."""
        return values.tolist()
