"""`register_config`, with which a plugin adds a section. Its keys are the fields of a dataclass or a pydantic model."""

import dataclasses
import math
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from torchtitan.config.fields import Key, fields_of, key_of
from torchtitan.config.schema import KEYS, Config
from torchtitan.config.upstream import RENAMED, UPSTREAM_ONLY_KEYS
from torchtitan.errors import UserError, refuse


class RegisteredSection:
    """A plugin's section. Each key is validated separately, so that all of a config's problems are reported at once."""

    def __init__(self, name: str, options_type: type) -> None:
        self.options_type = options_type
        self.keys: dict[str, Key] = {}
        self._adapters: dict[str, TypeAdapter[Any]] = {}
        problems = []
        for leaf, field in fields_of(options_type).items():
            if problem := self._add_key(f"{name}.{leaf}", field):
                problems.append(f"register_config: {name}.{leaf} {problem}.")
        refuse(problems)

    def _add_key(self, name: str, field: FieldInfo) -> str | None:
        """Returns the reason if the field cannot be a key."""
        key = key_of(name, field)
        if not key.is_plain:
            return "should be a bool, int, float or str, a Literal of strings, or a list of numbers or strings"
        if field.is_required():
            return "needs a default"
        if key.optional and key.default is not None:
            return "may be None, so None must be its default, because TOML cannot express None"
        if field.alias:
            return "has an alias, but a key can have only one name"
        rules = ConfigDict(strict=True, allow_inf_nan=key.default in (math.inf, -math.inf))
        self.keys[name] = key
        self._adapters[name] = TypeAdapter(field.rebuild_annotation(), config=rules)
        try:
            self.validate(name, key.default)
        except ValidationError as error:
            return f"has the default {key.default!r}: {error.errors()[0]['msg']}"
        return None

    def validate(self, name: str, value: Any) -> Any:
        """Returns the value as the key's type. Raises pydantic's ValidationError, as a built-in key does."""
        return self._adapters[name].validate_python(value)


REGISTERED: dict[str, RegisteredSection] = {}


def register_config(name: str, kind: type) -> None:
    """Adds the section [name], read as `config.name`. `kind` is a dataclass or a pydantic model with defaults."""
    if not (isinstance(kind, type) and (dataclasses.is_dataclass(kind) or issubclass(kind, BaseModel))):
        raise UserError(f"register_config takes a dataclass or a pydantic model, not {kind!r}.")
    if not name.isidentifier() or name.startswith(("_", "no_")):
        raise UserError(f"A config section's name is an identifier that starts with neither _ nor no_, not {name!r}.")
    if name in section_names() or name == "extends" or hasattr(Config, name):
        raise UserError(f"The name {name} is taken. Give the config section another name.")
    REGISTERED[name] = RegisteredSection(name, kind)


def registered_keys() -> dict[str, Key]:
    return {name: key for section in REGISTERED.values() for name, key in section.keys.items()}


def section_names() -> set[str]:
    """The name of every table that a config file may have, including upstream's and the parents of nested ones."""
    names = {name.rpartition(".")[0] for name in (*KEYS, *UPSTREAM_ONLY_KEYS, *RENAMED)}
    return {name.rsplit(".", depth)[0] for name in names for depth in (0, 1, 2)} | REGISTERED.keys()
