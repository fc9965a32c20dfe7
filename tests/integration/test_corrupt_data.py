"""A corrupt token cache and tokens from another tokenizer, on real ranks."""

import numpy as np
import pytest

from tests.support.jobs import read_metrics
from torchtitan.data.tokens.loading import EncodingOptions, open_files
from torchtitan.tokenizers.tiktoken import byte_tokenizer


@pytest.mark.full
def test_ranks_and_workers_rebuild_a_zeroed_cache_and_foreign_tokens_get_no_bits_per_byte(jobs, tmp_path):
    text, cache = tmp_path / "a.txt", tmp_path / "cache"
    text.write_text(" ".join(map(str, range(9000))))
    path = open_files([text], "text", EncodingOptions(byte_tokenizer(), 259, cache, False)).shards[0].path
    intact = path.read_bytes()
    path.write_bytes(intact[: len(intact) // 2].ljust(len(intact), b"\0"))
    np.save(tmp_path / "foreign.npy", np.arange(200, 259))
    settings = {"training.dataset_path": text, "training.data_cache_path": cache, "training.dataloader.num_workers": 2}
    settings |= {"training.steps": 1, "training.local_batch_size": 12, "model.n_layers": 1}
    job = jobs.run(settings | {"validation.enable": True, "validation.dataset_path": tmp_path / "foreign.npy"}, ranks=2)
    assert path.read_bytes() == intact
    (line,) = read_metrics(job.values["job.dump_folder"], "validation_loss")
    assert line["validation_bits_per_byte"] is None and "1 validation tokens are beyond" in job.output
