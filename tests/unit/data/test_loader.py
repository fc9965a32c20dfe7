import numpy as np
import pytest
import torch

from torchtitan.batch import Batch
from torchtitan.config.layout import Layout
from torchtitan.config.schema import DataLoaderConfig
from torchtitan.data.batches import Boundaries, make_batch
from torchtitan.data.loader import Loader
from torchtitan.data.mixture import Mixture
from torchtitan.data.row import Row
from torchtitan.data.sequences import ShuffledCorpus
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.data.tokens.formats import token_header


@pytest.fixture
def loaders(tmp_path):
    """Over the tokens 0 to 102 in two files: 25 whole sequences of 4."""
    shards = []
    for index, tokens in enumerate(np.split(np.arange(103, dtype=np.uint16), [42])):
        np.save(tmp_path / f"{index}.npy", tokens)
        shards.append(token_header(tmp_path / f"{index}.npy"))

    def loaders(ranks=1, workers=0, batch=6):
        source = ShuffledCorpus("numbers", Corpus(shards, 200), 4, "0")
        layout = Layout(1, 1, ranks, 1, 1, 4, batch, batch // ranks, batch // ranks)
        config = DataLoaderConfig(num_workers=workers)
        return [Loader([source], Mixture([1]), layout, rank, torch.device("cpu"), config) for rank in range(ranks)]

    return loaders


def take(loaders, steps):
    return Batch.join([loader.next_batch() for _ in range(steps) for loader in loaders])


def test_a_pass_visits_every_whole_sequence_once(loaders):
    batch = take(loaders(), 9)
    assert torch.equal(batch.labels, batch.inputs + 1)
    for start in (0, 25):
        assert sorted(batch.inputs[start : start + 25].flatten().tolist()) == list(range(100))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_order_survives_other_ranks_workers_and_batch_sizes(loaders, workers):
    expected = take(loaders(), 7).inputs
    seen, state = [], {"windows": 0}
    for ranks, batch, steps in [(2, 6, 2), (6, 6, 1), (3, 12, 2)]:
        resumed = loaders(ranks, workers, batch)
        for loader in resumed:
            loader.load_state_dict(state)
        seen.append(take(resumed, steps).inputs)
        state = resumed[0].state_dict()
    assert torch.equal(torch.cat(seen), expected)


@pytest.mark.parametrize(
    ("bos", "tokens", "documents"),
    [
        (8, [1, 9, 8, 1, 9, 8], [0, 0, 1, 1, 1, 2]),
        (9, [1, 9, 9, 1, 9, 9], [0, 0, 1, 1, 1, 2]),
        (9, [9, 1, 9, 9, 1, 1], [0, 0, 0, 1, 1, 1]),
        (9, [9, 9, 1, 1, 9, 9], [0, 1, 1, 1, 1, 2]),
        (9, [9], [0]),
    ],
)
def test_documents_are_numbered_from_their_markers(bos, tokens, documents):
    assert Boundaries(bos, 9).number_documents(torch.tensor([tokens])).tolist() == [documents]


@pytest.mark.parametrize(("boundaries", "marked"), [(Boundaries(8, 9), [0, 0, 1, 1]), (Boundaries(), [0, 0, 0, 0])])
def test_a_row_may_bring_its_own_documents_and_labels(boundaries, marked):
    tokens = np.array([1, 9, 8, 2, 3], np.uint16)
    own = Row(tokens[:4], np.array([0, 1, 1, 2]), np.array([False, True, False, True]))
    batch = make_batch([Row(tokens), own, Row(tokens[:0])], 4, boundaries)
    assert batch.inputs.tolist() == [[1, 9, 8, 2], [1, 9, 8, 2], [0, 0, 0, 0]]
    assert batch.labels.tolist() == [[9, 8, 2, 3], [9, -100, 2, -100], [-100] * 4]
    assert batch.documents.tolist() == [marked, [0, 1, 1, 2], [-1] * 4]
