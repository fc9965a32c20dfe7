"""The configuration and its schema as text."""

import json
import textwrap
from typing import Any

import tomli_w

from torchtitan.config.fields import Key
from torchtitan.config.schema import KEYS, Config


def to_table(config: Config) -> dict[str, Any]:
    """Every value that is set. It stands alone, so the file that it came from is left out."""
    return config.model_dump(exclude_none=True, exclude={"job": {"config_file"}})


def to_toml(config: Config) -> str:
    return tomli_w.dumps(to_table(config))


def _default(key: Key) -> str:
    return "unset" if key.default is None else json.dumps(key.default)


def flags_help() -> str:
    lines = [
        "Flags are --section.key value, --section.key=value or a bare boolean (--section.no-key turns",
        "it off). They override the file of --job.config_file, which overrides the defaults.",
    ]
    section = ""
    for name, key in KEYS.items():
        if name.rpartition(".")[0] != section:
            section = name.rpartition(".")[0]
            lines.append(f"\n[{section}]")
        lines.append(f"  --{name} <{key.type_name}>  (default: {_default(key)})")
        lines.append(textwrap.indent(textwrap.fill(key.description, 94), " " * 6))
    return "\n".join(lines)
