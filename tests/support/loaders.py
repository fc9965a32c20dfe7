"""The loaders of all data-parallel ranks in one process, saved and resumed as the checkpoint code does it."""

import json

import torch

from torchtitan.batch import Batch
from torchtitan.config.layout import Layout
from torchtitan.config.schema import DataLoaderConfig
from torchtitan.data.loader import CONSUMED_SAMPLES_KEY, HISTORY_KEY, Loader


def make_loaders(sources, weights=(1,), *, seq_len, batch, ranks=1, workers=0, boundaries=None, state=None):
    layout = Layout(1, 1, ranks, 1, 1, seq_len, batch, batch // ranks, batch // ranks)
    config = DataLoaderConfig(num_workers=workers)
    loaders = [Loader(sources, weights, layout, rank, torch.device("cpu"), config, boundaries) for rank in range(ranks)]
    if state:
        load_state(loaders, state)
    return loaders


def load_state(loaders, state, step=None):
    """Each rank gets only the keys that it asks for."""
    position = {key: state[key] for key in (HISTORY_KEY, CONSUMED_SAMPLES_KEY)}
    for loader in loaders:
        keys = loader.keys_to_load(position, state.keys(), step)
        loader.load_state_dict(position | {key: state[key] for key in keys}, step)


def saved_state(loaders):
    """The merged state after a round trip through JSON. A checkpoint keeps any one copy of a key, so all must agree."""
    state = {}
    for loader in loaders:
        for key, value in json.loads(json.dumps(loader.state_dict())).items():
            assert state.setdefault(key, value) == value, key
    return state


def take(loaders, steps):
    """The global batches of the next steps, concatenated."""
    return Batch.join([loader.next_batch() for _ in range(steps) for loader in loaders])
