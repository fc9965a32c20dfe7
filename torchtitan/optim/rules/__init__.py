"""Update rules: each optimizer's state, its update, and the inverse of that update.

Read `base.py` first, for the interface. To add an optimizer, subclass `UpdateRule` and call `register_optimizer`.

    adam.py, muon.py    the built-in rules
    dispatch.py         calls a rule on sharded weights, and sends whole matrices to owner ranks
    registry.py         `register_optimizer`, the adapter for torch.optim classes, and the check of a user's rule
"""
