"""The optimizer: parameter groups, update rules, gradient clipping and learning-rate schedules.

Read `container.py` first. In a step, the container passes each gradient to a clipping route, which calls a rule:

    container.py    runs the step, and owns the optimizer state; groups.py assigns weights to parameter groups
    route.py        the interface of a *route*: a gradient clipping strategy, which also decides when to update
    clipping/       the routes that update weights during backward
    weight.py       one parameter with its state, and the `update` and `undo_*` functions that routes call
    rules/          each optimizer's arithmetic; rounding.py rounds its results to bfloat16
    norm.py         the global gradient norm, and norms per layer; spikes.py has the threshold for skipping a step
    schedule.py     the learning rate as a function of the step
    ema.py          the exponential moving average of the weights
    divergence.py   the test of the loss that starts an automatic rollback

A route knows nothing of layouts, and a rule knows nothing of clipping. A new optimizer is an `UpdateRule`, a new way to
clip is a `OnePass` or a `Route`, and a new schedule is a function. Each has a `register_*` function.
"""
