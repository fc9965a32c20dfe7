"""Renders a config as TOML, compares it with a saved one, and renders the schema as --help, JSON and Markdown."""

import itertools
import json
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import tomli_w
from pydantic_core import PydanticUndefined

from torchtitan.config.family_keys import keys_by_family
from torchtitan.config.fields import Key, fields_of, keys_of
from torchtitan.config.manager import import_plugins_of
from torchtitan.config.parsing import flatten
from torchtitan.config.schema import KEYS, Config
from torchtitan.config.upstream import CONVERTED, RENAMED, UNSUPPORTED
from torchtitan.errors import UserError

# The pages under docs/ that explain each section.
_GUIDES = {
    "job": ["configuration.md"],
    "model": ["models.md", "fine-tuning.md", "mup.md"],
    "training": ["data.md", "optimizers.md"],
    "training.dataloader": ["data.md"],
    "validation": ["data.md", "evaluation.md"],
    "optimizer": ["optimizers.md", "optimizer-in-backward.md"],
    "lr_scheduler": ["optimizers.md"],
    "parallelism": ["parallelism.md"],
    "activation_checkpoint": ["parallelism.md"],
    "compile": ["parallelism.md"],
    "quantize.linear.float8": ["parallelism.md"],
    "checkpoint": ["checkpoints.md", "fine-tuning.md", "object-storage.md"],
    "metrics": ["formats.md"],
    "rollback": ["optimizers.md"],
    "ema": ["checkpoints.md"],
    "profiling": ["clusters.md"],
    "comm": ["clusters.md"],
    "experimental": ["extending.md"],
}


def to_table(config: Config) -> dict[str, Any]:
    """All values that are not None, as nested dicts. The result is self-contained, so it omits job.config_file."""
    table = config.model_dump(exclude_none=True, exclude={"job": {"config_file"}})
    if config.training.max_tokens or config.training.epochs:
        del table["training"]["steps"]  # a file may set only one of the three length keys
    for name, options in config.registered_sections.items():
        values = {leaf: getattr(options, leaf) for leaf in fields_of(type(options))}
        if values := {leaf: value for leaf, value in values.items() if value is not None}:
            table[name] = values
    return table


def values_of(table: dict[str, Any]) -> dict[str, Any]:
    """The values of a saved table by dotted key, with the default for each key that it lacks."""
    defaults = {name: key.default for name, key in KEYS.items()}
    return defaults | {setting.name: setting.value for setting in flatten(table, "")}


def changed_keys(saved: dict[str, Any], config: Config) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each key that differs from a saved table."""
    before, after = values_of(saved), values_of(to_table(config))
    pairs = {name: (before.get(name), after.get(name)) for name in after | before}
    return {name: (old, new) for name, (old, new) in pairs.items() if old != new}


def to_toml(config: Config) -> str:
    """TOML that is safe to print. tomli_w alone does not escape tabs, C1 controls or bidirectional overrides."""
    return "".join(map(_escaped, tomli_w.dumps(to_table(config))))


def _escaped(character: str) -> str:
    if character.isprintable() or character == "\n":
        return character
    code = ord(character)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def _default_text(key: Key) -> str:
    if key.default is PydanticUndefined:
        return "required"
    return "unset" if key.default is None else json.dumps(key.default)


def _keys_by_section() -> Iterator[tuple[str, list[Key]]]:
    for section, keys in itertools.groupby(KEYS.values(), lambda key: key.name.rpartition(".")[0]):
        yield section, list(keys)


def flags_help() -> str:
    lines = [
        "Flags are --section.key value, --section.key=value or a bare boolean (--section.no-key turns",
        "it off). They override the file of --job.config_file, which overrides the defaults.",
    ]
    for section, keys in _keys_by_section():
        lines.append(f"\n[{section}]")
        if section in _GUIDES:
            lines.append(f"  See {', '.join(f'docs/{page}' for page in _GUIDES[section])}.")
        lines += _flag_lines(keys)
        for family, declared in keys_by_family().items() if section == "model" else ():
            lines += [f"\n[model] with name = {family}", *_flag_lines(each.key for each in declared.values())]
    return "\n".join(lines)


def _flag_lines(keys: Iterable[Key]) -> Iterator[str]:
    for key in keys:
        yield f"  --{key.name} <{key.type_name}>  (default: {_default_text(key)})"
        yield textwrap.indent(textwrap.fill(key.description, 94), " " * 6)


def exit_on_help(usage: str, arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        with suppress(UserError):  # a bad flag must not hide the help
            import_plugins_of([argument for argument in arguments if argument not in ("-h", "--help")])
        print(f"usage: torchtitan {usage} [flags]\n\n{flags_help()}")
        sys.exit(0)


def json_schema() -> str:
    schema = Config.model_json_schema()
    schema["properties"]["extends"] = {"type": "string", "description": "A file whose values this one overrides."}
    model = schema["$defs"]["ModelConfig"]
    model["additionalProperties"] = False
    for declared in keys_by_family(with_plugins=False).values():
        for name, each in declared.items():
            described = each.adapter().json_schema() | {"description": each.key.description}
            model["properties"][name.removeprefix("model.")] = described
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}, indent=2) + "\n"


def reference() -> str:
    """The text of docs/reference.md."""
    lines = [
        "# Reference of all keys",
        "",
        "Generated by `torchtitan config --reference`. [Configuration](configuration.md) explains files and flags, and",
        "[Concepts](concepts.md) has the glossary.",
    ]
    for section, keys in _keys_by_section():
        lines += ["", f"## [{section}]"]
        if section in _GUIDES:
            lines += ["", f"See {' and '.join(f'[{page}]({page})' for page in _GUIDES[section])}."]
        lines += _key_table(keys)
        for key in keys:
            if key.holds_tables:
                lines += ["", f"### [[{key.name}]]", *_key_table(keys_of(key.item_type))]
        for family, declared in keys_by_family(with_plugins=False).items() if section == "model" else ():
            lines += ["", f"### Keys of {family}", *_key_table(each.key for each in declared.values())]

    renamed = RENAMED | {old: new for old, (new, _) in CONVERTED.items()}
    rows = [[f"`{old}`", f"`{new}`"] for old, new in sorted(renamed.items())]
    lines += ["", "## Older names", *_markdown_table(["upstream's name", "current name"], rows)]

    rows = [
        [f"`{name}`", ", ".join(map(json.dumps, accepted)), feature]
        for name, (feature, accepted) in UNSUPPORTED.items()
    ]
    lines += ["", "## Keys accepted only where they do nothing"]
    lines += _markdown_table(["key", "accepted values", "unsupported feature"], rows)
    return "\n".join(lines) + "\n"


def _key_table(keys: Iterable[Key]) -> list[str]:
    rows = [[f"`{key.name.rpartition('.')[2]}`", key.type_name, _default_text(key), key.description] for key in keys]
    return _markdown_table(["key", "type", "default", "meaning"], rows)


def _markdown_table(header: list[str], rows: list[list[str]]) -> list[str]:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(cell.replace("|", "/").replace("*", r"\*") for cell in cells) + " |"

    return ["", line(header), "|---" * len(header) + "|", *map(line, rows)]
