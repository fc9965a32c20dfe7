"""Converts Arrow's record batches to the rows that the same data would give as JSON."""

import json
from collections.abc import Callable
from typing import Any

import pyarrow
import pyarrow.compute

from torchtitan.data.files.rows import columns_to_read, has_conversation_columns
from torchtitan.data.files.values import without_nulls
from torchtitan.data.reading_rules import ReadingRules


def columns_to_load(schema: pyarrow.Schema, text_field: str, rules: ReadingRules) -> list[str]:
    """The columns that are parsed. For conversations it is all columns, so that the unused ones can be counted."""
    columns = columns_to_read(schema.names, text_field, rules)
    if not (columns and rules.normalizes_rows):
        return columns
    item_type = getattr(schema.field(columns[0]).type, "value_type", None)
    holds_messages = item_type is not None and pyarrow.types.is_struct(item_type)
    if holds_messages or (text_field not in columns and has_conversation_columns(columns, text_field, rules)):
        return [name for name in schema.names if schema.names.count(name) == 1]
    return columns


def rows_of_batch(batch: pyarrow.RecordBatch, text_field: str, rules: ReadingRules) -> list[dict[str, Any]]:
    """A column that is loaded only to be counted is never converted: it gives True, or None where it is empty."""
    parsed = columns_to_read(batch.schema.names, text_field, rules)
    if not rules.normalizes_rows:
        return batch.select(parsed).to_pylist()
    columns = {}
    for name in columns_to_load(batch.schema, text_field, rules):
        column = batch.column(name)
        if name not in parsed:
            columns[name] = [is_present or None for is_present in _is_present(column)]
        elif convert := _converter(column.type):
            columns[name] = [convert(value) for value in column.to_pylist()]
        else:
            columns[name] = column.to_pylist()
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _is_present(column: pyarrow.Array) -> list[bool]:
    if pyarrow.types.is_list(column.type) or pyarrow.types.is_large_list(column.type):
        return [bool(length) for length in column.value_lengths().to_pylist()]
    if pyarrow.types.is_string(column.type) or pyarrow.types.is_large_string(column.type):
        return [bool(length) for length in pyarrow.compute.binary_length(column).to_pylist()]
    return column.is_valid().to_pylist()


def _converter(kind: pyarrow.DataType) -> Callable[[Any], Any] | None:
    """A function that corrects a Python value of this Arrow type, or None if the value is already right."""
    if getattr(kind, "extension_name", "") == "arrow.json":  # the `datasets` library's type for mixed values
        return _unless_null(_decode_json)
    if pyarrow.types.is_struct(kind):
        fields = {field.name: _converter(field.type) or _unchanged for field in kind}
        # A struct has the fields of all rows, so a null is a field that this row lacks.
        return _unless_null(lambda struct: {key: fields[key](value) for key, value in without_nulls(struct).items()})
    if pyarrow.types.is_map(kind):
        convert_value = _converter(kind.item_type) or _unchanged
        return _unless_null(lambda pairs: {str(key): convert_value(value) for key, value in pairs})
    if hasattr(kind, "value_field") and (convert_item := _converter(kind.value_type)):
        return _unless_null(lambda items: [convert_item(item) for item in items])
    return None


def _unless_null(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else convert(value)


def _decode_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return text


def _unchanged(value: Any) -> Any:
    return value
