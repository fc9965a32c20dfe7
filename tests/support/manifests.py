"""Step folders without tensors, for tests of what is decided from a manifest."""

from pathlib import Path

from torchtitan.checkpoint.manifest import Manifest, RunIdentity, write_with_checksum
from torchtitan.checkpoint.storage import open_checkpoint
from torchtitan.config.manager import load_config
from torchtitan.config.render import to_table


def write_manifest(checkpoints, step, *, config=None, fingerprint=None, phases=(("tokens",),), files=None):
    """`phases` has the sources' identities for each time that the data position was reset."""
    folder, records = checkpoints / f"step-{step}", {}
    if isinstance(folder, Path):
        folder.mkdir(parents=True)
    for name, content in (files or {}).items():
        records[name] = write_with_checksum(open_checkpoint(folder), name, [content])
    member = {"name": "source", "key": "0/0", "settings": {}, "weight": 1, "taken": 0}
    phase = {"first_step": 1, "first_row": 0, "pattern_row": 0, "global_batch_size": 4, "seq_len": 2}
    history = [
        phase | {"sources": [member | {"number": number, "identity": name} for number, name in enumerate(names)]}
        for names in phases
    ]
    tokenizer = fingerprint and {"name": "tokenizer", "fingerprint": fingerprint}
    run = RunIdentity("llama3", {}, tokenizer, {"history": history}, "one rank", 4)
    Manifest(step, False, run, to_table(config or load_config([])), records).write(folder)
    return folder
