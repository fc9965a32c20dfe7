"""Predicts a run's memory and speed from its config, without the hardware, in two independent ways.

`torchtitan estimate` uses formulas, which are fast enough to search over layouts. Read `job.py` first: it holds their
inputs, which `trace.py` and `weights.py` measure on the meta device. To change a prediction, edit `memory.py` or
`speed.py`; to change which layouts are tried, edit `search.py`.

The dry run (`dry_run.py`) runs one real training step of one rank on fake tensors.
"""
