"""Rebuilds folders as tokenizing tools leave them, with side files and leftovers. The names follow each tool's source.

Each function fills a folder, and returns the config keys that the folder needs. The training tokens are `TRAINING`,
and the validation tokens, where the tool writes any, are `VALIDATION`.
"""

import gzip
import json
import pickle

import numpy as np

from tests.support import token_files as write

TRAINING = [list(range(start, start + length)) for start, length in ((10, 9), (30, 14), (50, 5), (70, 12))]
VALIDATION = [list(range(200, 220))]
ROWS = [json.dumps({"text": f"document {number}"}) + "\n" for number in range(4)]
UINT16 = {"token_dtype": "uint16"}
MD5 = "0123456789abcdef" * 2


def put(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            np.save(path, content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)


def nanogpt(folder):
    """data/shakespeare_char/prepare.py"""
    put(folder, {"prepare.py": "import os", "readme.md": "# data", "input.txt": "text", "meta.pkl": pickle.dumps({})})
    write.headerless(folder / "train.bin", TRAINING)
    write.headerless(folder / "val.bin", VALIDATION)
    return UINT16


def build_nanogpt(folder):
    """fineweb.py"""
    write.numpy(folder / "edufineweb_val_000000.npy", VALIDATION)
    write.numpy(folder / "edufineweb_train_000001.npy", TRAINING[:3])
    write.numpy(folder / "edufineweb_train_000002.npy", TRAINING[3:])
    return {}


def llm_c_shakespeare(folder):
    """dev/data/tinyshakespeare.py"""
    put(folder, {"tiny_shakespeare.txt": "text"})
    write.llm_c(folder / "tiny_shakespeare_train.bin", TRAINING)
    write.llm_c(folder / "tiny_shakespeare_val.bin", VALIDATION)
    return {}


def llm_c_stories(folder):
    """dev/data/tinystories.py"""
    put(folder, {"TinyStories_all_data.tar.gz": b"\x1f\x8b", "TinyStories_all_data/data00.json": '[{"story": "a"}]'})
    write.llm_c(folder / "TinyStories_train.bin", TRAINING)
    write.llm_c(folder / "TinyStories_val.bin", VALIDATION)
    return {}


def megatron_after_training(folder):
    """tools/preprocess_data.py, and then the caches of gpt_dataset.py, masked_dataset.py and blended_dataset.py."""
    write.megatron(folder / "web_text_document.bin", TRAINING)
    caches = {
        "web_text_document/cache/GPTDataset_indices/{}-GPTDataset-train": ["document_index", "shuffle_index"],
        "web_text_document/cache/T5MaskedWordPieceDataset_indices/{}-T5MaskedWordPieceDataset": ["sample_index"],
        "cache/{}-BlendedDataset-train": ["dataset_index", "dataset_sample_index"],
    }
    for prefix, arrays in caches.items():
        put(folder, {f"{prefix.format(MD5)}-{name}.npy": np.arange(50) for name in arrays})
        put(folder, {f"{prefix.format(MD5)}-description.txt": "{}"})
    put(folder, {"gpt2-vocab.json": '{"a": 0}', "gpt2-merges.txt": "a b"})
    return {}


def megatron_partitions(folder):
    """tools/preprocess_data.py --partitions 2"""
    put(folder, {"in.jsonl": "".join(ROWS), "in_0.jsonl": "".join(ROWS[::2]), "in_1.jsonl": "".join(ROWS[1::2])})
    for prefix, documents in {"web_0": TRAINING[::2], "web_1": TRAINING[1::2]}.items():
        write.megatron(folder / f"{prefix}_text_document.bin", documents)
    write.megatron(folder / "web_text_document.bin", TRAINING[::2] + TRAINING[1::2])
    return {}


def megatron_sentences(folder):
    """tools/preprocess_data.py --split-sentences"""
    put(folder, {"in.jsonl": "".join(ROWS), "in_ss.jsonl": '{"text": ["a", "b"]}\n'})
    write.megatron(folder / "web_text_sentence.bin", TRAINING, sentence=4)
    return {}


def datatrove_tasks(folder):
    """DocumentTokenizer with save_loss_metadata, in three tasks of which one gets no documents. It logs here too."""
    for name, documents in {"00000_00000_doc": TRAINING[:2], "00001_00000_doc": TRAINING[2:]}.items():
        path = write.datatrove(folder / f"{name}_shuffled.ds", documents)
        put(folder, {f"{path.name}.loss": b"\1" * sum(map(len, documents))})
    write.datatrove(folder / "00002_unshuffled.ds", [])
    logs = {"executor.json": "{}", "stats.json": "[]", "stats/00000.json": "[]", "logs/task_00000.log": "done"}
    put(folder / "logs", logs | {"completions/00000": ""})
    return {}


def datatrove_merged(folder):
    """The same, followed by DocumentTokenizerMerger."""
    for name in ("tokenized", "merged"):
        (folder / name).mkdir()
    datatrove_tasks(folder / "tokenized")
    write.datatrove(folder / "merged/000_web.ds", TRAINING[:3])
    write.datatrove(folder / "merged/001_web.ds", TRAINING[3:])
    put(folder, {"merged/web.ds.metadata": "gpt2|2\n40\n40.0 T"})
    return {}


def dolma(folder):
    """tokenizer/executor.py with three workers, of which one gets no documents."""
    for worker, documents in enumerate([TRAINING[:1], TRAINING[1:], []]):
        write.headerless(folder / f"part-{worker}-00000.npy", documents or [[0] * 5000])
        metadata = "".join(f"0,{len(document)},id,in.jsonl,1\r\n" for document in documents)
        put(folder, {f"part-{worker}-00000.csv.gz": gzip.compress(metadata.encode()), f"meta/{worker}.done": "now"})
    return UINT16


def olmo(folder):
    """dolma's shards in OLMo's train and val folders, and the data order that OLMo and OLMo-core cache."""
    for split, documents in {"train": TRAINING, "val": VALIDATION, "test": [[250] * 20]}.items():
        (folder / split).mkdir()
        write.headerless(folder / split / "part-0-00000.npy", documents)
    caches = [
        "train_data/global_indices",
        "work/dataset-common/indices-8-ab",
        f"work/dataset-{MD5 * 2}/instance-lengths",
    ]
    put(folder, {f"{name}.npy": bytes(range(1, 65)) for name in caches})
    return UINT16


def olmo_fine_tuning(folder, masked=()):
    """open-instruct's convert_sft_data_for_olmocore.py. The mask is false at the positions in `masked`."""
    write.headerless(folder / "token_ids_part_0000.npy", TRAINING)
    mask = bytes(position not in masked for position in range(sum(map(len, TRAINING))))
    tokenizer = {f"tokenizer/{name}": "{}" for name in ("tokenizer.json", "tokenizer_config.json", "merges.txt")}
    put(folder, {"labels_mask_part_0000.npy": mask, **tokenizer})
    return UINT16


WITH_VALIDATION = [nanogpt, build_nanogpt, llm_c_shakespeare, llm_c_stories, olmo]
ALL = [
    *WITH_VALIDATION,
    *(megatron_after_training, megatron_partitions, megatron_sentences),
    *(datatrove_tasks, datatrove_merged, dolma, olmo_fine_tuning),
]
