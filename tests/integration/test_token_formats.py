import numpy as np
import torch

from tests.support import token_files
from tests.support.jobs import END_TOKEN


def test_a_megatron_dataset_trains_as_its_tokens_do(jobs, tmp_path):
    tokens = np.load(jobs.tokens)[:2000]
    documents = np.split(tokens, np.flatnonzero(tokens[:-1] == END_TOKEN) + 1)
    token_files.megatron(tmp_path / "corpus.bin", documents, "<i4", sentence=5)
    settings = {"model.n_layers": 1, "training.steps": 3, "training.mask_documents": True}
    plain, indexed = (
        jobs.run(settings | {"training.dataset_path": path})
        for path in (token_files.numpy(tmp_path / "tokens.npy", documents), tmp_path / "corpus")
    )
    assert plain.column("loss") == indexed.column("loss")
    torch.testing.assert_close(plain.whole("weights"), indexed.whole("weights"), rtol=0, atol=0)
