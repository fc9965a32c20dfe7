"""Mixtral: Mistral with experts."""
