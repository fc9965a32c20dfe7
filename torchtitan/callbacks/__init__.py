"""Callbacks: code that the training loop calls at fixed points, to add a metric or a feature without changing the loop.

Read `base.py` first: it has the hooks. The trainer calls them, and `manager.py` checks and saves their state.
To add a built-in callback, give it a file like `layer_norms.py`, and list it in `manager.built_in_callbacks`.
"""
