"""Process-wide changes to torch, which are undone when the trainer that made them exits."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from torchtitan.errors import UserError

_scopes: list[ExitStack] = []


@contextmanager
def restoring_settings() -> Iterator[None]:
    """On exit, undoes the changes made inside, in reverse order. A change made outside any such scope is permanent."""
    with ExitStack() as scope:
        _scopes.append(scope)
        scope.callback(_scopes.remove, scope)
        yield


def call_on_restore(undo: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    """Calls `undo` when the innermost `restoring_settings` exits."""
    if _scopes:
        _scopes[-1].callback(undo, *args, **kwargs)


def override(owner: Any, name: str, value: object) -> None:
    """Replaces an attribute of one of torch's modules or classes, until the innermost `restoring_settings` exits."""
    require(owner, name)
    call_on_restore(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextmanager
def temporary_override(owner: Any, name: str, value: object) -> Iterator[None]:
    """Like `override`, but only inside this context."""
    require(owner, name)
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def require(owner: Any, name: str) -> None:
    """Raises if this torch release lacks the attribute, because overriding it would then silently have no effect."""
    if not hasattr(owner, name):
        raise UserError(
            f"torch {torch.__version__} has no {owner.__name__}.{name}, which this run relies on. "
            "Install the release of torch that constraints.txt names."
        )


@contextmanager
def record_memory_history() -> Iterator[None]:
    """Records CUDA allocations, for `dump_memory_history` to write."""
    torch.cuda.memory._record_memory_history(max_entries=100_000)
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)


def dump_memory_history(path: str) -> None:
    torch.cuda.memory._dump_snapshot(path)
