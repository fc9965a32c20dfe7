"""Llama pretraining from a TOML file."""
