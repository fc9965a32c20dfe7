"""Callbacks: the protocol, and the built-in ones."""
