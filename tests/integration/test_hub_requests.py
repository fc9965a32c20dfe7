"""A job's requests to the Hub must not grow with its ranks or workers."""

import json
import os
import time
from collections import Counter
from functools import partial

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.hub import mock_hub
from torchtitan.data.loader import Loader
from torchtitan.utils.store import JobStore

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
FROM_THE_HUB = dict.fromkeys(f"model.{key}" for key in ("dim", "n_layers", "n_heads", "n_kv_heads", "ffn_hidden_dim"))
FROM_THE_HUB |= {
    "model.vocab_size": None,
    "model.flavor": "auto",
    "model.hf_assets_path": "owner/model",
    "training.dataset": "hf:owner/corpus",
    "training.dataset_path": "parts/*/*.jsonl",
    "training.stream_lanes": 4,
    "training.steps": 3,
    "training.local_batch_size": 12,
}


def repositories():
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>"]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.add_special_tokens(vocabulary[-2:])
    model = {
        "config.json": json.dumps({"model_type": "llama", "vocab_size": 258, **SIZES}),
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps({"bos_token": "<s>", "eos_token": "</s>"}),
    }
    corpus = {
        f"parts/{part}/0.jsonl": "".join(json.dumps({"text": f"{part} {row} " * 20}) + "\n" for row in range(40))
        for part in "abcd"
    }
    named = {"owner/model": model, "owner/corpus": corpus}
    return {name: {path: text.encode() for path, text in files.items()} for name, files in named.items()}


def with_a_cache_of_its_own(folder, slow_seconds):
    """Rank 1's third read takes this long. Rank 0 makes the first look-up and rank 1 the others, the worst order."""
    os.environ["HF_HOME"] = str(folder / os.environ["RANK"])
    next_batch = Loader.next_batch

    def slow_batch(loader):
        if os.environ["RANK"] == "1" and loader.state.consumed_samples == 2 * loader.layout.global_batch_size:
            time.sleep(slow_seconds)
        return next_batch(loader)

    def in_worst_order(store, key, work, real=JobStore.compute_if_first):
        is_first = first_key.setdefault("key", key) == key
        if slow_seconds and is_first == (os.environ["RANK"] == "1"):
            time.sleep(0.3)
        real(store, key, work)

    first_key = {}
    Loader.next_batch, JobStore.compute_if_first = slow_batch, in_worst_order


def test_more_ranks_and_workers_make_no_more_requests_and_a_slow_read_is_no_hang(jobs, tmp_path, monkeypatch):
    def run(ranks, changes, slow_seconds):
        with mock_hub(repositories()) as (environment, requests):
            for name, value in environment.items():
                monkeypatch.setenv(name, value)
            prepare = partial(with_a_cache_of_its_own, tmp_path / str(ranks), slow_seconds)
            return jobs.run(FROM_THE_HUB | changes, ranks, prepare=prepare).column("loss"), Counter(requests)

    losses, requests = run(1, {}, 0)
    more_losses, more_requests = run(2, {"training.dataloader.num_workers": 2, "comm.train_timeout_seconds": 2}, 3)
    assert more_losses == pytest.approx(losses, rel=0, abs=1e-4)
    assert any("tokenizer.json" in request for request in requests) and any(
        "parts/d" in request for request in requests
    )
    # A look-up in a second cache lists the model's files again, so that count follows the look-ups and not the ranks.
    extra = list((more_requests - requests).elements())
    assert len(extra) <= 1 and all("/api/models/owner/model/tree/" in request for request in extra), extra
    assert more_requests.total() <= requests.total()
