"""The keys of [model] that a family declares: the fields of its `shape_type` that `ModelConfig` does not have."""

import json
import sys
from collections.abc import Iterator
from dataclasses import fields, replace
from types import SimpleNamespace
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter
from pydantic.fields import FieldInfo

from torchtitan.config.fields import Key, key_of
from torchtitan.config.schema import ModelConfig


class FamilyKey(NamedTuple):
    key: Key  # its default is None, because a key that is not set takes the flavor's value
    field: FieldInfo

    def adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.field.rebuild_annotation(), config=ConfigDict(strict=True, allow_inf_nan=False))

    def validate(self, value: Any) -> Any:
        """Returns the value as the config stores it, with a list for a tuple. Raises pydantic's ValidationError."""
        is_tuple = get_origin(key_of(self.key.name, self.field).value_type) is tuple and isinstance(value, list)
        value = self.adapter().validate_python(tuple(value) if is_tuple else value)
        return list(value) if isinstance(value, tuple) else value


def keys_of_shape(shape_type: type) -> dict[str, FamilyKey]:
    """By dotted name. A field of a type that TOML and flags cannot express is not a key, and only flavors set it."""
    keys = {}
    for leaf, field in _typed_fields(shape_type):
        key = key_of(f"model.{leaf}", field)
        if get_origin(key.value_type) is tuple and get_args(key.value_type)[1:] == (...,):
            key = replace(key, value_type=list[get_args(key.value_type)[0]])  # type: ignore[misc]
        if key.is_plain and leaf not in ModelConfig.model_fields:
            default = "" if field.is_required() or key.default is None else f", or else {json.dumps(key.default)}"
            description = f"{key.description} Unset: the flavor's value{default}.".strip()
            key = replace(key, default=None, optional="none" not in key.choices, description=description)
            keys[key.name] = FamilyKey(key, field)
    return keys


def _typed_fields(shape_type: type[Any]) -> Iterator[tuple[str, FieldInfo]]:
    """Leaves out a field whose annotation cannot be evaluated, as when its type is imported only for type checkers."""
    for field in (each for each in fields(shape_type) if each.init):
        bases = reversed(shape_type.__mro__)
        owner = next(base for base in bases if getattr(base, "__dataclass_fields__", {}).get(field.name) is field)
        names = getattr(sys.modules.get(owner.__module__), "__dict__", {})
        annotated = SimpleNamespace(__annotations__={field.name: field.type})
        try:
            hints = get_type_hints(annotated, dict(vars(owner)), names, include_extras=True)
        except NameError:
            continue
        yield field.name, FieldInfo.from_annotated_attribute(hints[field.name], field)


def keys_by_family(*, with_plugins: bool = True) -> dict[str, dict[str, FamilyKey]]:
    """The families that have keys of their own, with the built-in ones first."""
    from torchtitan.models.registry import BUILT_IN, FAMILIES  # the models import the config, so this comes late

    families = FAMILIES if with_plugins else BUILT_IN
    return {name: keys for name, family in families.items() if (keys := keys_of_shape(family.shape_type))}


def family_keys(preferred: str = "") -> dict[str, FamilyKey]:
    """The keys of all families. Where several declare a key, the `preferred` one's declaration is used.

    A folder or a checkpoint may choose the family later. `complete_shape` then refuses the keys of other families.
    """
    families = keys_by_family()
    return {name: key for keys in families.values() for name, key in keys.items()} | families.get(preferred, {})
