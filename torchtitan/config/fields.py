"""The building blocks of the schema, and the list of its keys."""

import types
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Union, cast, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, defer_build=True)


Int = Annotated[int, Field(lt=2**63)]
Float = Annotated[float, Field(allow_inf_nan=False)]
Rate = Annotated[float, Field(allow_inf_nan=False, le=1e30)]  # the optimizer's kernels take a float32
Timeout = Annotated[int, Field(le=2**63 // 10**6)]  # torch takes microseconds in an int64


def key(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


@dataclass(frozen=True)
class Key:
    """One key of the schema, by its dotted name."""

    name: str
    kind: Any  # the annotation, without None and constraints
    optional: bool
    default: Any
    description: str

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    @property
    def item_kind(self) -> Any:
        """What a list holds, or None if this is no list."""
        return get_args(self.kind)[0] if get_origin(self.kind) is list else None

    @property
    def holds_tables(self) -> bool:
        return is_section(self.item_kind)

    @property
    def type_name(self) -> str:
        if self.choices:
            return " | ".join(self.choices)
        if self.item_kind:
            return "tables" if self.holds_tables else "lists" if get_origin(self.item_kind) is list else "list"
        return str(self.kind.__name__)


def is_section(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section)


def fields_of(kind: type[Any]) -> dict[str, FieldInfo]:
    """The fields of a pydantic model or of a dataclass."""
    if issubclass(kind, BaseModel):
        return kind.model_fields
    hints = get_type_hints(kind, include_extras=True)
    given = (field for field in fields(kind) if field.init)
    return {field.name: FieldInfo.from_annotated_attribute(hints[field.name], field) for field in given}


def key_of(name: str, field: FieldInfo) -> Key:
    kind: Any = field.annotation
    members = get_args(kind) if get_origin(kind) in (Union, types.UnionType) else ()
    optional = len(members) == 2 and type(None) in members
    if optional:
        (kind,) = (member for member in members if member is not type(None))
    if get_origin(kind) is Annotated:
        kind = get_args(kind)[0]
    return Key(name, kind, optional, field.get_default(call_default_factory=True), field.description or "")


def keys_of(section: type[Section], prefix: str = "") -> Iterator[Key]:
    for name, field in section.model_fields.items():
        if is_section(kind := cast(Any, field.annotation)):
            yield from keys_of(kind, f"{prefix}{name}.")
        else:
            yield key_of(prefix + name, field)
