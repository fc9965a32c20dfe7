"""Writes a folder with a producer's own code: `python -m tests.support.real_producers PACKAGE FOLDER`.

Each writes the training tokens of producer_folders.py. To install the writers beside the project's torch:

    pip install --no-deps datatrove dolma megatron-core ai2-olmo humanize loguru msgspec smart_open wrapt
"""

import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tests.support.producer_folders import TRAINING


def skip_init_of(*packages):
    """These packages import all of their dependencies at the top, and the writers need few of them."""
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def datatrove(folder):
    from datatrove.data import Document
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.tokens.merger import DocumentTokenizerMerger
    from datatrove.pipeline.tokens.tokenizer import DocumentTokenizer
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(256)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(tokenizer_path := str(folder / "tokenizer.json"))

    def read(data, rank, world_size):
        for document in TRAINING[2 * rank : 2 * rank + 2]:  # the third task gets none
            yield Document(" ".join(map(str, document)), "id")

    tokenize = DocumentTokenizer(str(folder / "tokenized"), tokenizer_path, save_loss_metadata=True)
    merge = DocumentTokenizerMerger(
        str(folder / "tokenized"), str(folder / "merged"), "web", max_tokens_per_file=15, save_loss_metadata=True
    )
    LocalPipelineExecutor([read, tokenize], tasks=3, workers=1, logging_dir=str(folder / "tokenized/logs")).run()
    LocalPipelineExecutor([merge], logging_dir=str(folder / "merged")).run()


def dolma(folder):
    skip_init_of("dolma", "dolma.core", "dolma.tokenizer")
    from dolma.tokenizer.data_types import TokenizerOutput
    from dolma.tokenizer.memmap_writer import MemmapWriter

    for worker, documents in enumerate([TRAINING[:1], TRAINING[1:], []]):
        with MemmapWriter(str(folder / f"part-{worker}-00000"), np.dtype("uint16"), max_tokens=5000) as writer:
            writer.write_many([TokenizerOutput.from_tokens("id", "in.jsonl", 1, tokens) for tokens in documents])


def megatron(folder):
    """Two partitions and their merge, as tools/preprocess_data.py makes them, and the caches of a blend."""
    import torch
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    *parts, whole = (str(folder / f"{name}_text_document") for name in ("web_0", "web_1", "web"))
    merged = IndexedDatasetBuilder(f"{whole}.bin", np.uint16)
    for number, prefix in enumerate(parts):
        builder = IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
        for document in TRAINING[number::2]:
            builder.add_document(torch.tensor(document), [len(document)])
        builder.finalize(f"{prefix}.idx")
        merged.add_index(prefix)
    merged.finalize(f"{whole}.idx")

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=4,
        blend=(parts, [0.5, 0.5]),
        split="1,0,0",
        path_to_cache=str(folder / "cache"),
        tokenizer=SimpleNamespace(eod=0, vocab_size=256, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    BlendedMegatronDatasetBuilder(GPTDataset, [8, 0, 0], lambda: True, config).build()
    assert list(folder.glob("cache/*BlendedDataset*.npy"))


def olmo(folder):
    """OLMo trains on dolma's shards, and caches their order."""
    dolma(folder)
    skip_init_of("olmo", "olmo.data")
    sys.modules["olmo.util"] = SimpleNamespace(roundrobin=None, threaded_generator=None)  # needs the cloud clients
    from olmo.data.iterable_dataset import IterableDataset

    IterableDataset(TRAINING, 2, work_dir=folder / "train_data")


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
