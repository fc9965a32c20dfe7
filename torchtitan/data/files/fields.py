"""What a row holds: text, token ids or a conversation."""

from collections.abc import Collection, Mapping
from typing import Any, Literal

import numpy as np

from torchtitan.data.files.conversations import BadConversation, Conversation, decoded, read_conversation, type_name
from torchtitan.data.files.json_rows import BrokenRow
from torchtitan.utils.files import is_unicode

Content = str | np.ndarray | Conversation
Kind = Literal["text", "token ids", "conversations"]

DEFAULT_FIELD = "text"
# Looked for in this order where text_field is not set, and a row has no text.
OTHER_FIELDS = (("messages",), ("conversations",), ("prompt", "completion"), ("input_ids",))
UNDECODABLE = BrokenRow("the text is not valid Unicode; save the file as UTF-8")
_BESIDE = ("system", "tools", "attention_mask", "labels")  # read with a conversation, or with ids
_ABSENT = object()


def columns_to_read(names: Collection[str], field: str) -> list[str]:
    """Those of a table's columns that `content_of` looks at. Empty if the table lacks the field."""
    beside = [name for name in _BESIDE if name in names and name != field]
    if field in names or field.partition(".")[0] in names:
        own = field if field in names else field.partition(".")[0]
        return [own] if field == DEFAULT_FIELD else list(dict.fromkeys([own, *beside]))
    others = [name for group in OTHER_FIELDS if set(group) <= set(names) for name in group]
    return [*others, *beside] if others and field == DEFAULT_FIELD else []


def content_of(row: Any, field: str) -> Content | BrokenRow:
    """The row's text, ids or conversation. A row that is not an object is itself the field's value."""
    if isinstance(row, BrokenRow):
        return row
    try:
        if not isinstance(row, dict):
            return _content(row, field, {})
        if (value := value_at(row, field, _ABSENT)) is not _ABSENT:
            return _content(value, field, row)
        groups = [group for group in OTHER_FIELDS if field == DEFAULT_FIELD and set(group) <= row.keys()]
        if not groups:
            fields = ", ".join(map(str, row))[:200] or "none"
            return BrokenRow(f"no field {field!r} (it has {fields}); name yours with text_field")
        name, *second = next((group for group in groups if row[group[-1]] is not None), groups[0])
        if second:
            return read_conversation(row, row[name], row[second[0]])
        if not isinstance(value := decoded(row[name]), list):
            return BrokenRow(f"{name!r} should be a list, not {type_name(value)}")
        return _token_ids(value, name, row) if name == "input_ids" else read_conversation(row, [], value)
    except BadConversation as error:
        return BrokenRow(str(error))
    except RecursionError:
        return BrokenRow("the row is nested too deeply")


def value_at(row: Mapping[str, Any], field: str, default: Any = None) -> Any:
    """Dots lead into nested objects, unless the row has a field of that whole name."""
    if field in row:
        return row[field]
    value: Any = row
    for name in field.split("."):
        if not isinstance(value, dict) or name not in value:
            return default
        value = value[name]
    return value


def kind_of(content: Content) -> Kind:
    return "text" if isinstance(content, str) else "token ids" if isinstance(content, np.ndarray) else "conversations"


def misplaced(content: Content, expected: Kind) -> BrokenRow:
    return BrokenRow(f"{kind_of(content)} in a source of {expected}; give each kind its own entry in training.sources")


def as_text(content: Content) -> tuple[str] | BrokenRow:
    return (content,) if isinstance(content, str) else misplaced(content, "text")


def as_token_ids(vocab_size: int, content: Content) -> np.ndarray | BrokenRow:
    if not isinstance(content, np.ndarray):
        return misplaced(content, "token ids")
    if len(outside := content[(content < 0) | (content >= vocab_size)]):
        # Skipping such rows would hide a wrong tokenizer.
        reason = f"token {outside[0]} is outside the vocabulary of {vocab_size}"
        return BrokenRow(f"{reason}; set model.vocab_size, or the tokenizer that made this file", ends_file=True)
    return content


def _content(value: Any, field: str, row: Mapping[str, Any]) -> Content | BrokenRow:
    if isinstance(value, str):
        return value if is_unicode(value) else UNDECODABLE
    if isinstance(value, list) and value:
        if type(value[0]) is int:
            return _token_ids(value, field, row)
        if isinstance(first := decoded(value[0]), dict) and first.keys() & {"role", "from"}:
            return read_conversation(row, [], value)
    hint = "; join it into one string, or name another field with text_field" * isinstance(value, list | dict)
    return BrokenRow(f"{field!r} should be text, not {type_name(value)}{hint}")


def _token_ids(ids: list[Any], field: str, row: Mapping[str, Any]) -> np.ndarray | BrokenRow:
    """The ids, without the padding that the row's attention_mask marks."""
    if set(map(type, ids)) - {int} or max(map(abs, ids), default=0) >= 1 << 63:
        return BrokenRow(f"{field!r} should hold only token ids")
    mask, labels = (decoded(row.get(name)) if field == "input_ids" else None for name in ("attention_mask", "labels"))
    is_token = np.ones(len(ids), bool)
    if isinstance(mask, list):
        if len(mask) != len(ids):
            return BrokenRow(f"'attention_mask' has {len(mask)} items, and {field!r} has {len(ids)}")
        is_token = np.array([item != 0 for item in mask], bool)
    if isinstance(labels, list) and any(label == -100 and kept for label, kept in zip(labels, is_token, strict=False)):
        reason = "'labels' leaves out some tokens, but rows of ids are trained on whole"
        return BrokenRow(f"{reason}; give the conversations as messages, or remove 'labels'", ends_file=True)
    return np.array(ids, np.int64)[is_token]
