"""The building blocks of the schema, and the list of its keys."""

import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field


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
            return "tables" if self.holds_tables else "list" if self.item_kind is str else "lists"
        return str(self.kind.__name__)


def is_section(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section)


def keys_of(section: type[Section], prefix: str = "") -> Iterator[Key]:
    for name, field in section.model_fields.items():
        kind: Any = field.annotation
        optional = get_origin(kind) in (Union, types.UnionType)
        if optional:
            (kind,) = (member for member in get_args(kind) if member is not type(None))
        if get_origin(kind) is Annotated:
            kind = get_args(kind)[0]
        if is_section(kind):
            yield from keys_of(kind, f"{prefix}{name}.")
        else:
            yield Key(prefix + name, kind, optional, field.default, field.description or "")
