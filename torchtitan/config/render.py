"""The configuration and its schema as text."""

import itertools
import json
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tomli_w
from pydantic_core import PydanticUndefined

from torchtitan.config.fields import Key, fields_of, keys_of
from torchtitan.config.older_names import CONVERTED, RENAMED, UNSUPPORTED
from torchtitan.config.schema import KEYS, Config
from torchtitan.config.settings import flatten


def to_table(config: Config) -> dict[str, Any]:
    """Every value that is set. It stands alone, so the file that it came from is left out."""
    table = config.model_dump(exclude_none=True, exclude={"job": {"config_file"}})
    if config.training.max_tokens or config.training.epochs:
        del table["training"]["steps"]  # a file gives the length once
    for name, options in config.registered_sections.items():
        values = {leaf: getattr(options, leaf) for leaf in fields_of(type(options))}
        if values := {leaf: value for leaf, value in values.items() if value is not None}:
            table[name] = values
    return table


def values_of(table: dict[str, Any]) -> dict[str, Any]:
    """A saved table's values by dotted key. A key that the table lacks had its default."""
    defaults = {name: key.default for name, key in KEYS.items()}
    return defaults | {setting.name: setting.value for setting in flatten(table, "")}


def changed_keys(saved: dict[str, Any], config: Config) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each key that differs from a saved table."""
    before, after = values_of(saved), values_of(to_table(config))
    pairs = {name: (before.get(name), after.get(name)) for name in after | before}
    return {name: (old, new) for name, (old, new) in pairs.items() if old != new}


def to_toml(config: Config) -> str:
    """Text that is safe to print. tomli_w leaves tabs, C1 controls and direction overrides in strings as they are."""
    return "".join(map(_escaped, tomli_w.dumps(to_table(config))))


def _escaped(character: str) -> str:
    if character.isprintable() or character == "\n":
        return character
    code = ord(character)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def _default(key: Key) -> str:
    if key.default is PydanticUndefined:
        return "required"
    return "unset" if key.default is None else json.dumps(key.default)


def _by_section() -> Iterator[tuple[str, list[Key]]]:
    for section, keys in itertools.groupby(KEYS.values(), lambda key: key.name.rpartition(".")[0]):
        yield section, list(keys)


def flags_help() -> str:
    lines = [
        "Flags are --section.key value, --section.key=value or a bare boolean (--section.no-key turns",
        "it off). They override the file of --job.config_file, which overrides the defaults.",
    ]
    for section, keys in _by_section():
        lines.append(f"\n[{section}]")
        for key in keys:
            lines.append(f"  --{key.name} <{key.type_name}>  (default: {_default(key)})")
            lines.append(textwrap.indent(textwrap.fill(key.description, 94), " " * 6))
    return "\n".join(lines)


def exit_on_help(usage: str, arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(f"usage: torchtitan {usage} [flags]\n\n{flags_help()}")
        sys.exit(0)


def json_schema() -> str:
    schema = Config.model_json_schema()
    schema["properties"]["extends"] = {"type": "string", "description": "A file whose values this one overrides."}
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}, indent=2) + "\n"


def reference() -> str:
    """The text of docs/reference.md."""

    def row(*cells: str) -> str:
        return "| " + " | ".join(cell.replace("|", "/").replace("*", r"\*") for cell in cells) + " |"

    def key_rows(keys: Iterable[Key]) -> Iterator[str]:
        for key in keys:
            yield row(f"`{key.name.rpartition('.')[2]}`", key.type_name, _default(key), key.description)

    head = [row("key", "type", "default", "meaning"), "|---|---|---|---|"]
    lines = ["# Reference of all keys", "", "Made by `torchtitan config --reference`."]
    for section, keys in _by_section():
        lines += ["", f"## [{section}]", "", *head, *key_rows(keys)]
        for key in filter(lambda key: key.holds_tables, keys):
            lines += ["", f"### [[{key.name}]]", "", *head, *key_rows(keys_of(key.item_kind))]
    renamed = {**RENAMED, **{old: new for old, (new, _) in CONVERTED.items()}}
    lines += ["", "## Older names", "", row("upstream's name", "today's"), "|---|---|"]
    lines += [row(f"`{old}`", f"`{new}`") for old, new in sorted(renamed.items())]
    lines += [
        "",
        "## Keys accepted only where they do nothing",
        "",
        row("key", "values", "no support for"),
        "|---|---|---|",
    ]
    lines += [row(f"`{name}`", ", ".join(map(json.dumps, idle)), lack) for name, (lack, idle) in UNSUPPORTED.items()]
    return "\n".join(lines) + "\n"
