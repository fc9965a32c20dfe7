"""The configuration: every key, how files and flags are read, and which combinations are refused. Imports no torch.

Read `schema.py` first, which declares the keys, and then `manager.py`, which resolves files and flags into a `Config`.
To add a key, declare it in `schema.py` and run `torchtitan config --reference > docs/reference.md`. If it conflicts
with another key or has no effect without one, say so in `checks.py`. Upstream torchtitan's spellings are in
`upstream.py`, and a plugin adds a section through `sections.py`.
"""
