"""Predicts a run from its configuration: by arithmetic, or by a dry run on fake tensors."""
