"""Datasets that are streamed."""
