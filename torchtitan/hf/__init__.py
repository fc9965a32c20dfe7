"""Converts between a run's checkpoints and Hugging Face model folders.

`importing.py` loads safetensors weights into a sharded model, and `exporting.py` writes a checkpoint as a folder that
transformers can load. Read `base_model.py` first: it decides which config and tokenizer files a checkpoint keeps, and
so what an export contains besides weights. `averaging.py` checks the checkpoints of an averaged export. The weight
names and config.json keys of a model family are not here, but in its `HuggingFaceFormat` under `models/`.
"""
