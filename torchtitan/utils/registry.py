"""The table behind every `register_*` function. Imports no torch."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from torchtitan.errors import UserError, did_you_mean

T = TypeVar("T")


class Registry(dict[str, T]):
    """Maps the names that a config can use to their implementations: the built-in ones, then those of plugins.

    `kind` names an entry in error messages, as in "optimizer". `reserved` lists names that have no entry but cannot be
    registered either, such as aliases.
    """

    def __init__(self, kind: str, built_in: Mapping[str, T] | None = None, *, reserved: Iterable[str] = ()) -> None:
        super().__init__(built_in or {})
        self.kind = kind
        self._built_in_names = set(self)
        self._reserved_names = frozenset(reserved)

    def register(self, name: str, entry: T, *, may_replace_built_in: bool = False) -> None:
        is_replaceable = may_replace_built_in and self.is_built_in(name)
        if name in self._reserved_names or (name in self and not is_replaceable):
            article = "an" if self.kind[0] in "aeiou" else "a"
            raise UserError(f"There is {article} {self.kind} named {name} already.")
        self._built_in_names.discard(name)
        self[name] = entry

    def lookup(self, name: str, config_key: str) -> T:
        """Returns the entry that `config_key` names, or raises an error that lists the choices."""
        if name not in self:
            raise UserError(f"{config_key} takes {', '.join(self)}, not {name!r}.{did_you_mean(name, self)}")
        return self[name]

    def is_built_in(self, name: str) -> bool:
        return name in self._built_in_names
