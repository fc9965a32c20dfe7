"""Plugins: importing the user's module, and the tables in which it registers its models, optimizers and so on."""

import importlib
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from torchtitan.errors import UserError, did_you_mean
from torchtitan.utils.files import user_path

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


def import_custom(locations: str) -> None:
    """Imports a comma-separated list of module names or .py files.

    An error inside a module keeps its traceback, because the user needs that to debug their code.
    """
    if locations.endswith(".py") and user_path(locations).is_file():  # the file's own name may contain a comma
        _import_module(locations)
        return
    for location in filter(None, locations.split(",")):
        _import_module(location.strip())


def _import_module(location: str) -> None:
    path = user_path(location).resolve()
    is_file = location.endswith(".py")
    name = path.stem if is_file else location
    if is_file and not path.is_file():
        raise UserError(f"experimental.custom_import: {location} does not exist.")
    components = [name] if is_file else name.split(".")
    if not all(component.isidentifier() for component in components):
        raise UserError(f"experimental.custom_import: {name!r} is not a name that Python can import.")

    folder = str(path.parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # the module exists, and one of its own imports failed
            raise
        raise UserError(
            f"experimental.custom_import: there is no module {name}. Give an importable module or a .py file."
        ) from None
    if is_file and Path(module.__file__ or "").resolve() != path:
        raise UserError(f"experimental.custom_import: another module is named {name} already. Rename {location}.")
