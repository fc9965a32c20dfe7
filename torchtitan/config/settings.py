"""Settings as the user wrote them, in a TOML file or on the command line."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli

from torchtitan.config.shipped import find_config
from torchtitan.errors import UserError
from torchtitan.utils.files import read_text

MAX_NESTING = 16
MAX_EXTENDED_FILES = 16


@dataclass(frozen=True)
class Setting:
    name: str  # dotted, as spelled by the user
    value: Any
    origin: str  # the file or flag, for messages


class Words(tuple[str, ...]):
    """What followed a flag. Only the key's type can tell what it means."""


def read_flags(arguments: Sequence[str]) -> list[Setting]:
    flags: list[tuple[str, list[str]]] = []
    for argument in arguments:
        if argument.startswith("--"):
            flag, equals, value = argument.partition("=")
            flags.append((flag, [value] if equals else []))
        elif flags:
            flags[-1][1].append(argument)
        else:
            hint = f"--job.config_file {argument}" if argument.endswith(".toml") else "--section.key value"
            raise UserError(f"Expected a flag, not {argument!r}. Write {hint}.")
    return [Setting(flag[2:].replace("-", "_"), Words(words), flag) for flag, words in flags]


def read_files(path: Path, children: tuple[Path, ...] = ()) -> list[list[Setting]]:
    """The settings of a file, after those of the files that it extends."""
    if path.resolve() in (child.resolve() for child in children):
        raise UserError("Files extend each other in a cycle: " + " → ".join(map(str, (*children, path))) + ".")
    if len(children) >= MAX_EXTENDED_FILES:
        raise UserError(f"{children[0]} extends a chain of more than {MAX_EXTENDED_FILES} files.")
    table = read_table(path)
    parent = table.pop("extends", None)
    own = list(flatten(table, str(path)))
    if parent is None:
        return [own]
    if not isinstance(parent, str) or "\0" in parent:
        raise UserError(f'{path}: extends takes one path, as in extends = "base.toml".')
    return [*read_files(find_config(parent, path.parent, f"{path}: extends"), (*children, path)), own]


def read_table(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomli.loads(text)
    except RecursionError:
        raise UserError(f"{path} is nested more than {MAX_NESTING} levels deep.") from None
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = "\n    " + text.split("\n")[int(place[1]) - 1][:200] if place else ""
        raise UserError(f"{path} is not valid TOML: {error}.{line}") from None


def flatten(table: Mapping[str, Any], origin: str, prefix: str = "") -> Iterator[Setting]:
    if prefix.count(".") > MAX_NESTING:
        raise UserError(f"{origin} is nested more than {MAX_NESTING} levels deep.")
    for name, value in table.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, origin, f"{prefix}{name}.")
        else:
            yield Setting(prefix + name, value, origin)
