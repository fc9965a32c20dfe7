import os
import time

import pytest
import torch
from torch.utils.data import Dataset

from torchtitan.config.schema import DataLoaderConfig
from torchtitan.data.batches import Workers


class Traced(Dataset):
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 8

    def __getitem__(self, index):
        (self.folder / str(index)).touch()
        return torch.tensor(os.getpid())


def workers(folder, device="cpu", **options):
    return Workers(Traced(folder), DataLoaderConfig(num_workers=1, **options), torch.device(device))


@pytest.mark.parametrize("persistent", [False, True])
def test_only_persistent_workers_serve_a_second_pass(tmp_path, persistent):
    passes = workers(tmp_path, persistent_workers=persistent)
    assert len({int(pid) for _ in range(2) for pid in passes}) == (1 if persistent else 2)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("ahead", [1, 5])
def test_a_worker_prefetches_as_many_items_as_configured(tmp_path, ahead):
    items = iter(workers(tmp_path, prefetch_factor=ahead))
    next(items)
    while not (tmp_path / str(ahead)).exists():
        time.sleep(0.01)
    items.close()
    assert len(list(tmp_path.iterdir())) == 1 + ahead


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("pinned", [False, True])
def test_batches_are_pinned_if_asked(tmp_path, pinned):
    assert {item.is_pinned() for item in workers(tmp_path, "cuda", pin_memory=pinned)} == {pinned}
