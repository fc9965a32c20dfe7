"""Classifies a row as text, token ids or a conversation, and extracts that content.

Local files and streamed datasets both go through `parse_row`, so a row means the same wherever it comes from.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from torchtitan.data.files.conversations import (
    INVALID_UNICODE,
    BadConversation,
    Conversation,
    decode_if_json,
    parse_conversation,
    type_name,
)
from torchtitan.utils.files import is_unicode

Content = str | np.ndarray | Conversation
RowKind = Literal["text", "token ids", "conversations"]

DEFAULT_TEXT_FIELD = "text"
_AUXILIARY_FIELDS = ("system", "tools", "attention_mask", "labels")  # read along with a conversation or token ids
_IGNORE_INDEX = -100  # the label that transformers leaves out of the loss
_MISSING = object()


@dataclass(frozen=True)
class BadRow:
    """Takes the place of a row that cannot be used. The reader then either reports it or skips it."""

    reason: str
    is_fatal: bool = False  # it must not be skipped, for example because the next row cannot be found


UNDECODABLE = BadRow(INVALID_UNICODE)
TOO_DEEP = BadRow("the row is nested too deeply")


class RowSchema(NamedTuple):
    """A set of fields in which datasets are commonly published, and the function that parses such a row."""

    fields: tuple[str, ...]
    parse: Callable[..., Content | BadRow]  # called as parse(row, *fields)


def _parse_message_list(row: Mapping[str, Any], field: str) -> Content | BadRow:
    messages = _list_in(row, field)
    return messages if isinstance(messages, BadRow) else parse_conversation(row, [], messages)


def _parse_prompt_and_completion(row: Mapping[str, Any], prompt: str, completion: str) -> Content:
    return parse_conversation(row, row[prompt], row[completion])


def _parse_id_list(row: Mapping[str, Any], field: str) -> Content | BadRow:
    ids = _list_in(row, field)
    return ids if isinstance(ids, BadRow) else _parse_token_ids(ids, field, row)


# Tried in this order when text_field is not set and the row has no "text".
STANDARD_SCHEMAS = (
    RowSchema(("messages",), _parse_message_list),
    RowSchema(("conversations",), _parse_message_list),
    RowSchema(("prompt", "completion"), _parse_prompt_and_completion),
    RowSchema(("input_ids",), _parse_id_list),
)


def _matching_schemas(names: Collection[str], text_field: str) -> list[RowSchema]:
    if text_field != DEFAULT_TEXT_FIELD:
        return []
    return [schema for schema in STANDARD_SCHEMAS if all(field in names for field in schema.fields)]


def columns_to_read(names: Collection[str], text_field: str) -> list[str]:
    """The columns of a table that `parse_row` needs. Empty if it could parse no row of such a table."""
    if text_field == DEFAULT_TEXT_FIELD and text_field in names:
        return [text_field]
    column = text_field if text_field in names else text_field.partition(".")[0]
    if column in names:
        columns = [column]
    else:
        columns = [field for schema in _matching_schemas(names, text_field) for field in schema.fields]
    if not columns:
        return []
    return columns + [name for name in _AUXILIARY_FIELDS if name in names and name not in columns]


def parse_row(row: Any, text_field: str) -> Content | BadRow:
    """The row's text, token ids or conversation. A row that is not a dict is taken as the value of `text_field`."""
    if isinstance(row, BadRow):
        return row
    try:
        if not isinstance(row, dict):
            return _parse_value(row, text_field, {})
        if (value := get_field(row, text_field, _MISSING)) is not _MISSING:
            return _parse_value(value, text_field, row)
        schemas = _matching_schemas(row, text_field)
        if not schemas:
            fields = ", ".join(map(str, row))[:200] or "none"
            return BadRow(f"no field {text_field!r} (it has {fields}); name yours with text_field")
        # A table that mixes schemas has the columns of all of them, with nulls in those that a row does not use.
        schema = next((schema for schema in schemas if row[schema.fields[-1]] is not None), schemas[0])
        return schema.parse(row, *schema.fields)
    except BadConversation as error:
        return BadRow(str(error))
    except RecursionError:
        return TOO_DEEP


def get_field(row: Mapping[str, Any], field: str, default: Any = None) -> Any:
    """The value of a field. "a.b" means row["a"]["b"], unless the row has a field that is literally named "a.b"."""
    if field in row:
        return row[field]
    value: Any = row
    for name in field.split("."):
        if not isinstance(value, dict) or name not in value:
            return default
        value = value[name]
    return value


def kind_of(content: Content) -> RowKind:
    if isinstance(content, str):
        return "text"
    return "token ids" if isinstance(content, np.ndarray) else "conversations"


def kind_of_rows(rows: Iterable[Any], text_field: str) -> RowKind | None:
    """The kind of the first usable row, or None if there is none."""
    for row in rows:
        content = parse_row(row, text_field)
        if not isinstance(content, BadRow):
            return kind_of(content)
    return None


def wrong_kind(content: Content, expected: RowKind) -> BadRow:
    return BadRow(f"{kind_of(content)} in a source of {expected}; give each kind its own entry in training.sources")


def _list_in(row: Mapping[str, Any], field: str) -> list[Any] | BadRow:
    value = decode_if_json(row[field])
    return value if isinstance(value, list) else BadRow(f"{field!r} should be a list, not {type_name(value)}")


def _parse_value(value: Any, text_field: str, row: Mapping[str, Any]) -> Content | BadRow:
    """Classifies the value of `text_field` by its type, since the field's name says nothing about it."""
    if isinstance(value, str):
        return value if is_unicode(value) else UNDECODABLE
    if isinstance(value, list) and value:
        if type(value[0]) is int:
            return _parse_token_ids(value, text_field, row)
        first = decode_if_json(value[0])
        if isinstance(first, dict) and ("role" in first or "from" in first):
            return parse_conversation(row, [], value)
    reason = f"{text_field!r} should be text, not {type_name(value)}"
    if isinstance(value, list | dict):
        reason += "; join it into one string, or name another field with text_field"
    return BadRow(reason)


def _parse_token_ids(ids: list[Any], field: str, row: Mapping[str, Any]) -> np.ndarray | BadRow:
    """The ids, without the padding that the row's attention_mask marks."""
    has_other_types = bool(set(map(type, ids)) - {int})
    if has_other_types or max(map(abs, ids), default=0) >= 1 << 63:
        return BadRow(f"{field!r} should hold only token ids")
    tokens = np.array(ids, np.int64)
    if field != "input_ids":
        return tokens

    is_token = np.ones(len(ids), bool)
    mask = decode_if_json(row.get("attention_mask"))
    if isinstance(mask, list):
        if len(mask) != len(ids):
            return BadRow(f"'attention_mask' has {len(mask)} items, and {field!r} has {len(ids)}")
        is_token = np.array([item != 0 for item in mask], bool)
    labels = decode_if_json(row.get("labels"))
    if isinstance(labels, list) and any(
        label == _IGNORE_INDEX and is_kept for label, is_kept in zip(labels, is_token, strict=False)
    ):
        reason = "'labels' masks some tokens, but every token in a row of ids is trained on"
        return BadRow(f"{reason}; give the conversations as messages, or remove 'labels'", is_fatal=True)
    return tokens[is_token]
