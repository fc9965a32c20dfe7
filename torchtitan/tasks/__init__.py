"""Scores a model on the tasks of lm-evaluation-harness, in any layout.

Read `scorer.py` first. Rank 0 alone imports `harness.py`, which turns tasks into token sequences and their
log-likelihoods into metrics. `batches.py` divides the sequences among the data-parallel ranks.
"""
