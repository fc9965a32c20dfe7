"""The building blocks of the schema, and `Key`, which describes one of its fields to the parser and the help text."""

import types
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Union, cast, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo


class Section(BaseModel):
    """The base class of a TOML table in the schema."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, defer_build=True)


Int = Annotated[int, Field(lt=2**63)]
Float = Annotated[float, Field(allow_inf_nan=False)]
Coefficient = Annotated[float, Field(allow_inf_nan=False, le=1e30)]  # the optimizer's kernels take a float32
Timeout = Annotated[int, Field(le=2**63 // 10**6)]  # in seconds; PyTorch stores microseconds in an int64


def key(default: Any, description: str, **constraints: Any) -> Any:
    """Declares a field of a section. `constraints` are pydantic's, such as gt=0."""
    return Field(default, description=description, **constraints)


@dataclass(frozen=True)
class Key:
    name: str  # dotted, such as training.steps
    value_type: Any  # the annotation, without None and without constraints
    optional: bool
    default: Any
    description: str

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.value_type) if get_origin(self.value_type) is Literal else ()

    @property
    def item_type(self) -> Any:
        """The type of a list's items, or None if the key is not a list."""
        return get_args(self.value_type)[0] if get_origin(self.value_type) is list else None

    @property
    def holds_tables(self) -> bool:
        return _is_section(self.item_type)

    @property
    def is_plain(self) -> bool:
        """Whether a plugin's key may have this type."""
        has_text_choices = bool(self.choices) and all(isinstance(choice, str) for choice in self.choices)
        return self.value_type in (bool, int, float, str) or self.item_type in (int, float, str) or has_text_choices

    @property
    def type_name(self) -> str:
        """The type as the help text shows it."""
        if self.choices:
            return " | ".join(self.choices)
        if self.holds_tables:
            return "tables"
        if self.item_type:
            return "lists" if get_origin(self.item_type) is list else "list"
        return str(self.value_type.__name__)


def _is_section(annotation: Any) -> bool:
    return get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Section)


def fields_of(section_type: type[Any]) -> dict[str, FieldInfo]:
    """The fields of a pydantic model or of a dataclass."""
    if issubclass(section_type, BaseModel):
        return section_type.model_fields
    hints = get_type_hints(section_type, include_extras=True)
    init_fields = (field for field in fields(section_type) if field.init)
    return {field.name: FieldInfo.from_annotated_attribute(hints[field.name], field) for field in init_fields}


def key_of(name: str, field: FieldInfo) -> Key:
    value_type: Any = field.annotation
    members = get_args(value_type) if get_origin(value_type) in (Union, types.UnionType) else ()
    optional = len(members) == 2 and type(None) in members
    if optional:
        (value_type,) = (member for member in members if member is not type(None))
    if get_origin(value_type) is Annotated:
        value_type = get_args(value_type)[0]
    return Key(name, value_type, optional, field.get_default(call_default_factory=True), field.description or "")


def keys_of(section: type[Section], prefix: str = "") -> Iterator[Key]:
    """The keys of a section and of the sections nested in it."""
    for name, field in section.model_fields.items():
        if _is_section(annotation := cast(Any, field.annotation)):
            yield from keys_of(annotation, f"{prefix}{name}.")
        else:
            yield key_of(prefix + name, field)
