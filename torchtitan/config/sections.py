"""Config sections that a plug-in adds. A section's keys are the fields of a dataclass or of a pydantic model."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from torchtitan.config.fields import Key, fields_of, key_of
from torchtitan.config.older_names import OLDER_KEYS, RENAMED
from torchtitan.config.schema import KEYS, Config
from torchtitan.errors import UserError, refuse

_SCALARS = (bool, int, float, str)


class RegisteredSection:
    def __init__(self, name: str, kind: type) -> None:
        self.kind = kind
        self.keys: dict[str, Key] = {}
        self._adapters: dict[str, TypeAdapter[Any]] = {}
        refuse(problem for leaf, field in fields_of(kind).items() for problem in self._add(f"{name}.{leaf}", field))

    def _add(self, name: str, field: FieldInfo) -> Iterator[str]:
        key, place = key_of(name, field), f"register_config: {name}"
        has_text_choices = key.choices and all(isinstance(choice, str) for choice in key.choices)
        if not (key.kind in _SCALARS or key.item_kind in (int, float, str) or has_text_choices):
            yield f"{place} should be a bool, int, float or str, a Literal of strings, or a list of numbers or strings."
        elif field.is_required():
            yield f"{place} needs a default."
        elif key.optional and key.default is not None:
            yield f"{place} may be None, so None must be its default, as TOML cannot write it."
        elif field.alias:
            yield f"{place} has an alias, but a key has one name."
        else:
            rules = ConfigDict(strict=True, allow_inf_nan=key.default in (math.inf, -math.inf))
            self.keys[name], self._adapters[name] = key, TypeAdapter(field.rebuild_annotation(), config=rules)
            try:
                self.validate(name, key.default)
            except ValidationError as error:
                yield f"{place} has the default {key.default!r}: {error.errors()[0]['msg']}."

    def validate(self, name: str, value: Any) -> Any:
        """The value as the key's type. Raises pydantic's ValidationError, as a built-in key does."""
        return self._adapters[name].validate_python(value)


REGISTERED: dict[str, RegisteredSection] = {}


def register_config(name: str, kind: type) -> None:
    """Add the section [name], read as `config.name`. `kind` is a dataclass or a pydantic model, with defaults."""
    if not (isinstance(kind, type) and (dataclasses.is_dataclass(kind) or issubclass(kind, BaseModel))):
        raise UserError(f"register_config takes a dataclass or a pydantic model, not {kind!r}.")
    if not name.isidentifier() or name.startswith(("_", "no_")):
        raise UserError(f"A config section's name is an identifier that starts with neither _ nor no_, not {name!r}.")
    if name in section_names() or name == "extends" or hasattr(Config, name):
        raise UserError(f"The name {name} is taken, so the config section needs another.")
    REGISTERED[name] = RegisteredSection(name, kind)


def registered_keys() -> dict[str, Key]:
    return {name: key for section in REGISTERED.values() for name, key in section.keys.items()}


def section_names() -> set[str]:
    """Every table that a file may have, in any spelling."""
    names = {name.rpartition(".")[0] for name in (*KEYS, *OLDER_KEYS, *RENAMED)}
    return {name.rsplit(".", depth)[0] for name in names for depth in (0, 1, 2)} | REGISTERED.keys()
