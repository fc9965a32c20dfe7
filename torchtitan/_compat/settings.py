"""Changes to torch that hold for the whole process, and are undone when the trainer that made them ends."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from torchtitan.errors import UserError

_scopes: list[ExitStack] = []


@contextmanager
def restoring_settings() -> Iterator[None]:
    """Undoes the changes made inside, the latest first. A change made outside any such scope stays."""
    with ExitStack() as scope:
        _scopes.append(scope)
        scope.callback(_scopes.remove, scope)
        yield


def undo_later(undo: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    """Calls `undo` when the innermost `restoring_settings` ends."""
    if _scopes:
        _scopes[-1].callback(undo, *args, **kwargs)


def override(owner: Any, name: str, value: object) -> None:
    """Replaces a function or a setting in one of torch's modules."""
    require(owner, name)
    undo_later(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def require(owner: Any, name: str) -> None:
    """Refuses a torch without this name, where replacing it would have no effect."""
    if not hasattr(owner, name):
        raise UserError(
            f"torch {torch.__version__} has no {owner.__name__}.{name}, which this run relies on. "
            "Install the release of torch that constraints.txt names."
        )
