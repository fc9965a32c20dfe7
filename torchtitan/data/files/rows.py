"""Classifies a row as text, token ids or a conversation, and extracts that content.

Local files and streamed datasets both go through `parse_row`, so a row means the same wherever it comes from.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np

from torchtitan.data.files.conversations import (
    INVALID_UNICODE,
    OPTION_FIELDS,
    Conversation,
    is_message_list,
    parse_conversation,
)
from torchtitan.data.files.remarks import Remark, unused
from torchtitan.data.files.values import (
    BadConversation,
    decode_if_json,
    is_absent,
    text_if_bool,
    text_if_number,
    type_name,
    with_nan_as_null,
)
from torchtitan.data.reading_rules import ReadingRules
from torchtitan.utils.files import is_unicode

Content = str | np.ndarray | Conversation
RowKind = Literal["text", "token ids", "conversations"]

DEFAULT_TEXT_FIELD = "text"
_AUXILIARY_FIELDS = ("system", "tools", "attention_mask", "labels")  # read along with a conversation or token ids
_INSTRUCTION_FIELDS = ("input", "context", "history")  # read along with an instruction
# The fields that can mask tokens in a row of ids, and the value that does so.
_LABELS = {"labels": -100}
_LOSS_MASKS = _LABELS | {"completion_mask": 0, "assistant_masks": 0}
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
    parse: Callable[..., Content | BadRow]  # called as parse(row, rules, *fields)


def _without(row: Mapping[str, Any], *fields: str) -> dict[str, Any]:
    return {key: value for key, value in row.items() if key not in fields}


def _parse_message_list(row: Mapping[str, Any], rules: ReadingRules, field: str) -> Content | BadRow:
    messages = _list_in(row, field)
    return messages if isinstance(messages, BadRow) else parse_conversation(_without(row, field), [], messages, rules)


def _parse_prompt_and_completion(row: Mapping[str, Any], rules: ReadingRules, prompt: str, completion: str) -> Content:
    return parse_conversation(_without(row, prompt, completion), row[prompt], row[completion], rules)


def _parse_instruction(row: Mapping[str, Any], rules: ReadingRules, instruction: str, output: str) -> Content | BadRow:
    """Alpaca's rows, as LLaMA-Factory reads them: the input follows on a new line, and the history is trained on."""
    texts = {name: text_if_number(row.get(name)) for name in (instruction, "input", "context", output)}
    texts[output] = text_if_bool(texts[output])
    for name, text in texts.items():
        if not isinstance(text, str) and (text is not None or name == output):
            return BadRow(f"{name!r} should be text, not {type_name(text)}")
    answer = texts.pop(output)
    history = decode_if_json(row.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        return BadRow("'history' should be a list of [instruction, output] pairs")
    pairs = [*history, ["\n".join(filter(None, texts.values())), answer]]
    turns = (zip(("user", "assistant"), pair, strict=True) for pair in pairs)
    messages = [{"role": role, "content": text} for turn in turns for role, text in turn]
    conversation = parse_conversation(_without(row, instruction, output, *_INSTRUCTION_FIELDS), [], messages, rules)
    question = pairs[-1][0]
    if not question:
        conversation.remarks.add(Remark("have an empty question, whose answer is trained on"))
    for name in ("instruction", "prompt", "question"):
        # A second question may be the real one, unless it only repeats the first.
        if unused("field", name) in conversation.remarks and row[name] != question:
            conversation.remarks.remove(unused("field", name))
            conversation.remarks.add(unused("field", name, is_warning=True))
    return conversation


def _parse_id_list(row: Mapping[str, Any], rules: ReadingRules, field: str) -> Content | BadRow:
    ids = _list_in(row, field)
    return ids if isinstance(ids, BadRow) else _parse_token_ids(ids, field, row, rules)


# Tried in this order when text_field is not set and the row has no "text".
_FIRST_SCHEMAS = (
    RowSchema(("messages",), _parse_message_list),
    RowSchema(("conversations",), _parse_message_list),
    RowSchema(("prompt", "completion"), _parse_prompt_and_completion),
    RowSchema(("input_ids",), _parse_id_list),
)
STANDARD_SCHEMAS = (
    *_FIRST_SCHEMAS,
    RowSchema(("conversation",), _parse_message_list),
    RowSchema(("instruction", "output"), _parse_instruction),
    RowSchema(("instruction", "response"), _parse_instruction),
    RowSchema(("INSTRUCTION", "RESPONSE"), _parse_instruction),
    RowSchema(("prompt", "response"), _parse_instruction),
    RowSchema(("question", "answer"), _parse_instruction),
    RowSchema(("question", "response"), _parse_instruction),
)
_ANSWER_FIELDS = frozenset(schema.fields[-1] for schema in STANDARD_SCHEMAS) - {"input_ids"}


def standard_schemas(rules: ReadingRules) -> tuple[RowSchema, ...]:
    return STANDARD_SCHEMAS if rules.normalizes_rows else _FIRST_SCHEMAS


def _matching_schemas(names: Collection[str], text_field: str, rules: ReadingRules) -> list[RowSchema]:
    if text_field != DEFAULT_TEXT_FIELD:
        return []
    return [schema for schema in standard_schemas(rules) if all(field in names for field in schema.fields)]


def has_conversation_columns(names: Collection[str], text_field: str, rules: ReadingRules) -> bool:
    return any(schema.fields[-1] in _ANSWER_FIELDS for schema in _matching_schemas(names, text_field, rules))


def columns_to_read(names: Collection[str], text_field: str, rules: ReadingRules) -> list[str]:
    """The columns of a table that `parse_row` needs. Empty if it could parse no row of such a table."""
    auxiliary: tuple[str, ...] = _AUXILIARY_FIELDS
    if rules.normalizes_rows:
        auxiliary += (*OPTION_FIELDS, *_LOSS_MASKS)
    column = text_field if text_field in names else text_field.partition(".")[0]
    columns = [column] if column in names else []
    if rules.normalizes_rows and has_conversation_columns(names, text_field, rules):
        auxiliary += _INSTRUCTION_FIELDS  # even beside a text column, which may be null
    elif columns and text_field == DEFAULT_TEXT_FIELD:
        return columns
    columns += [field for schema in _matching_schemas(names, text_field, rules) for field in schema.fields]
    return list(dict.fromkeys(columns + [name for name in auxiliary if name in names])) if columns else []


def parse_row(row: Any, text_field: str, rules: ReadingRules) -> Content | BadRow:
    """The row's text, token ids or conversation. A row that is not a dict is taken as the value of `text_field`."""
    if isinstance(row, BadRow):
        return row
    try:
        if not isinstance(row, dict):
            return _parse_value(row, text_field, {}, rules)
        value = get_field(row, text_field, _MISSING)
        if rules.normalizes_rows and not (isinstance(value, str) and value):
            row = with_nan_as_null(row)
            value = get_field(row, text_field, _MISSING)
        # CSV writes a null as an empty text.
        is_null = rules.normalizes_rows and (
            value is None or (value == "" and _has_conversation(row, text_field, rules))
        )
        if (value is _MISSING or is_null) and (schemas := _matching_schemas(row, text_field, rules)):
            schema = _schema_in_use(row, schemas, rules)
            return schema.parse(row, rules, *schema.fields)
        if value is _MISSING:
            fields = ", ".join(map(str, row))[:200] or "none"
            return BadRow(f"no field {text_field!r} (it has {fields}); name yours with text_field")
        return _parse_value(value, text_field, row, rules)
    except BadConversation as error:
        return BadRow(str(error))
    except RecursionError:
        return TOO_DEEP


def _has_conversation(row: Mapping[str, Any], text_field: str, rules: ReadingRules) -> bool:
    return has_conversation_columns([name for name, value in row.items() if not is_absent(value)], text_field, rules)


def _schema_in_use(row: Mapping[str, Any], schemas: list[RowSchema], rules: ReadingRules) -> RowSchema:
    """A table that mixes schemas has the columns of all of them, with nulls or empty cells in those of other rows."""
    with_answer = [schema for schema in schemas if row[schema.fields[-1]] is not None] or schemas
    if not rules.normalizes_rows:
        return with_answer[0]
    return max(with_answer, key=lambda schema: fmean(not is_absent(row[field]) for field in schema.fields))


def remarks_on(row: Any, content: Content, text_field: str, rules: ReadingRules) -> Collection[Remark]:
    """What a usable row has that did not reach its document."""
    if isinstance(content, Conversation):
        return content.remarks
    has_answer_field = isinstance(row, dict) and not _ANSWER_FIELDS.isdisjoint(row)
    if isinstance(content, str) and has_answer_field and _has_conversation(row, text_field, rules):
        return [Remark("have both 'text' and a conversation, and are read as plain text")]
    if isinstance(content, str) and not content:
        return [Remark("have no text, and count as empty documents", is_warning=False)]
    return ()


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


def kind_of_rows(rows: Iterable[Any], text_field: str, rules: ReadingRules) -> RowKind | None:
    """The kind of the first usable row, or None if there is none."""
    for row in rows:
        content = parse_row(row, text_field, rules)
        if not isinstance(content, BadRow):
            return kind_of(content)
    return None


def wrong_kind(content: Content, expected: RowKind) -> BadRow:
    return BadRow(f"{kind_of(content)} in a source of {expected}; give each kind its own entry in training.sources")


def _list_in(row: Mapping[str, Any], field: str) -> list[Any] | BadRow:
    value = decode_if_json(row[field])
    return value if isinstance(value, list) else BadRow(f"{field!r} should be a list, not {type_name(value)}")


def _parse_value(value: Any, text_field: str, row: Mapping[str, Any], rules: ReadingRules) -> Content | BadRow:
    """Classifies the value of `text_field` by its type, since the field's name says nothing about it."""
    if isinstance(value, str):
        return value if is_unicode(value) else UNDECODABLE
    if isinstance(value, list) and value:
        if type(value[0]) is int:
            return _parse_token_ids(value, text_field, row, rules)
        if is_message_list(value):
            column = text_field if text_field in row else text_field.partition(".")[0]
            return parse_conversation(_without(row, column), [], value, rules)
    reason = f"{text_field!r} should be text, not {type_name(value)}"
    if isinstance(value, list | dict):
        reason += "; join it into one string, or name another field with text_field"
    return BadRow(reason)


def _parse_token_ids(ids: list[Any], field: str, row: Mapping[str, Any], rules: ReadingRules) -> np.ndarray | BadRow:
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
    for name, masking_value in (_LOSS_MASKS if rules.normalizes_rows else _LABELS).items():
        values = decode_if_json(row.get(name))
        if isinstance(values, list) and any(
            value == masking_value and is_kept for value, is_kept in zip(values, is_token, strict=False)
        ):
            reason = f"{name!r} masks some tokens, but every token in a row of ids is trained on"
            return BadRow(f"{reason}; give the conversations as messages, or remove {name!r}", is_fatal=True)
    return tokens[is_token]
