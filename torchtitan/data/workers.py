"""Runs a dataset in the loader's worker processes, or in this one."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

from torchtitan.config.schema import DataLoaderConfig
from torchtitan.distributed.signals import leave_signals_to_parent
from torchtitan.errors import JobError


class Workers:
    """Iterates over a dataset in worker processes. They hand a JobError over as an item, to spare it a traceback."""

    def __init__(self, dataset: Dataset, config: DataLoaderConfig, device: torch.device) -> None:
        self.dataset, self.config, self.device = dataset, config, device
        self._kept = self._make_loader() if config.persistent_workers else None

    def _make_loader(self) -> StatefulDataLoader:
        config, count = self.config, self.config.num_workers
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*set_vital.*")  # torchdata's call, deprecated by torch
            return StatefulDataLoader(
                self.dataset,
                batch_size=None,
                collate_fn=_unchanged,
                num_workers=count,
                worker_init_fn=leave_signals_to_parent,
                persistent_workers=config.persistent_workers and count > 0,
                prefetch_factor=config.prefetch_factor if count else None,
                pin_memory=config.pin_memory and self.device.type == "cuda",
                snapshot_every_n_steps=None,  # its snapshots depend on the number of workers; ours do not
                generator=torch.Generator(),
            )

    def __iter__(self) -> Iterator[Any]:
        # No variable holds a passing loader, so that its workers end with this loop, even on an error.
        for item in self._make_loader() if self._kept is None else self._kept:
            if isinstance(item, JobError):
                raise item
            yield item


def _unchanged(item: Any) -> Any:
    return item
