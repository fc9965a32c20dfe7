"""Tokenizers: one interface over two back ends, tiktoken and Hugging Face's tokenizers library. Imports no torch.

Read `base.py` first: the rest of the framework uses only its `Tokenizer`. `loading.py` picks the back end for a path or
a name. To follow another of transformers' tokenizer classes, change `settings.py`. To add a back end, subclass
`Tokenizer` and recognize its files in `loading.py`.

Token caches and checkpoints store a tokenizer's fingerprint, so the result of `Tokenizer.files` must not change.
"""
