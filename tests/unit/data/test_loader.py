import numpy as np
import pytest
import torch

from tests.support.loaders import make_loaders, saved_state, take
from torchtitan.data.batches import Boundaries, collate
from torchtitan.data.sources import Row, ShuffledCorpus
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.data.tokens.formats import read_token_file


@pytest.fixture
def loaders(tmp_path):
    """Over the tokens 0 to 102 in two files: 25 whole sequences of 4."""
    shards = []
    for index, tokens in enumerate(np.split(np.arange(103, dtype=np.uint16), [42])):
        np.save(tmp_path / f"{index}.npy", tokens)
        shards.append(read_token_file(tmp_path / f"{index}.npy"))

    def loaders(ranks=1, workers=0, batch=6, state=None):
        source = ShuffledCorpus("numbers", Corpus(shards, 200), 4, "0")
        return make_loaders([source], seq_len=4, batch=batch, ranks=ranks, workers=workers, state=state)

    return loaders


def test_an_epoch_visits_every_whole_sample_once(loaders):
    batch = take(loaders(), 9)
    assert torch.equal(batch.labels, batch.inputs + 1)
    for start in (0, 25):
        assert sorted(batch.inputs[start : start + 25].flatten().tolist()) == list(range(100))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_order_survives_other_ranks_workers_and_batch_sizes(loaders, workers):
    expected = take(loaders(), 7).inputs
    seen, state = [], None
    for ranks, batch, steps in [(2, 6, 2), (6, 6, 1), (3, 12, 2)]:
        resumed = loaders(ranks, workers, batch, state)
        seen.append(take(resumed, steps).inputs)
        state = saved_state(resumed)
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
def test_documents_are_numbered_from_bos_and_eos(bos, tokens, documents):
    assert Boundaries(bos, 9).document_ids(torch.tensor([tokens])).tolist() == [documents]


@pytest.mark.parametrize(("boundaries", "marked"), [(Boundaries(8, 9), [0, 0, 1, 1]), (Boundaries(), [0, 0, 0, 0])])
def test_a_sample_may_have_its_own_document_ids_and_loss_mask(boundaries, marked):
    tokens = np.array([1, 9, 8, 2, 3], np.uint16)
    own = Row(tokens[:4], np.array([0, 1, 1, 2]), np.array([False, True, False, True]))
    batch = collate([Row(tokens), own, Row(tokens[:0])], 4, boundaries)
    assert batch.inputs.tolist() == [[1, 9, 8, 2], [1, 9, 8, 2], [0, 0, 0, 0]]
    assert batch.labels.tolist() == [[9, 8, 2, 3], [9, -100, 2, -100], [-100] * 4]
    assert batch.documents.tolist() == [marked, [0, 1, 1, 2], [-1] * 4]
