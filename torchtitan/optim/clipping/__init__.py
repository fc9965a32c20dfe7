"""Gradient clipping when the optimizer steps in backward, before the global gradient norm is known.

    exact.py       equals ordinary clipping: it updates at once, and undoes and redoes a step that needed clipping
    one_pass.py    routes that clip each tensor as it arrives, and never undo; start here to write your own
    routes.py      the registry, and the decision which route a run uses

Ordinary clipping is `Deferred`, in `optim/route.py`. What each route can do is declared in `config/routes.py`.
"""
