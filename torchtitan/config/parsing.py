"""Parses flags and TOML files into `Setting`s, and converts each setting's value to the type of its key."""

import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_origin

import tomli

from torchtitan.config.fields import Key, keys_of
from torchtitan.errors import UserError, did_you_mean
from torchtitan.utils.files import read_text, user_path
from torchtitan.utils.remote.credentials import without_credentials
from torchtitan.utils.remote.url import URL_PREFIX

MAX_NESTING = 16
MAX_EXTENDED_FILES = 16
MAX_NAME_BYTES = 255  # Linux's limits for a file name and a path
MAX_PATH_BYTES = 4095

_PACKAGE = Path(__file__).parents[1]
# The shipped configs are inside the package when it is installed from a wheel, and next to it in a checkout.
_SHIPPED_CONFIGS = (_PACKAGE if (_PACKAGE / "train_configs").is_dir() else _PACKAGE.parent) / "train_configs"
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


@dataclass(frozen=True)
class Setting:
    """One key and value as the user wrote them."""

    name: str  # dotted, such as training.steps
    value: Any
    origin: str  # the file or the flag, for error messages


class FlagArguments(tuple[str, ...]):
    """The strings that followed a flag. They can be converted only once the key's type is known."""


# Flags and files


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
            raise UserError(f"Expected a flag, not {without_credentials(argument)!r}. Write {hint}.")
    return [Setting(flag[2:].replace("-", "_"), FlagArguments(values), flag) for flag, values in flags]


def find_config(name: str, folder: Path = Path(), key: str = "job.config_file") -> Path:
    """Looks for `name` as a path relative to `folder`, and then among the shipped configs."""
    if problem := why_not_a_path(name):
        raise UserError(f"{key} {problem}")
    path = folder / user_path(name)
    if path.exists():
        return path
    shipped = {file.stem: file for file in sorted(_SHIPPED_CONFIGS.glob("*.toml"))}
    if name.removesuffix(".toml") in shipped:
        return shipped[name.removesuffix(".toml")]
    hint = did_you_mean(path.stem, shipped)
    raise UserError(f"The config file {path} does not exist. These come with the package: {', '.join(shipped)}.{hint}")


def read_config_files(path: Path, children: tuple[Path, ...] = ()) -> list[list[Setting]]:
    """Returns the settings of each file in an `extends` chain, base first. `children` are the files that led here."""
    if path.resolve() in (child.resolve() for child in children):
        raise UserError("Files extend each other in a cycle: " + " → ".join(map(str, (*children, path))) + ".")
    if len(children) >= MAX_EXTENDED_FILES:
        raise UserError(f"{children[0]} extends a chain of more than {MAX_EXTENDED_FILES} files.")
    table = read_table(path)
    parent = table.pop("extends", None)
    settings = list(flatten(table, str(path)))
    if parent is None:
        return [settings]
    if not isinstance(parent, str) or "\0" in parent:
        raise UserError(f'{path}: extends takes one path, as in extends = "base.toml".')
    parent_path = find_config(parent, path.parent, f"{path}: extends")
    return [*read_config_files(parent_path, (*children, path)), settings]


def read_table(path: Path) -> dict[str, Any]:
    """Parses one TOML file. A syntax error is reported with its line."""
    text = read_text(path)
    try:
        return tomli.loads(text)
    except RecursionError:
        raise UserError(f"{path} is nested more than {MAX_NESTING} levels deep.") from None
    except ValueError as error:
        line_number = re.search(r"at line (\d+)", str(error))
        line = "\n    " + without_credentials(text.split("\n")[int(line_number[1]) - 1])[:200] if line_number else ""
        raise UserError(f"{path} is not valid TOML: {error}.{line}") from None


def flatten(table: Mapping[str, Any], origin: str, prefix: str = "") -> Iterator[Setting]:
    """Turns nested tables into settings with dotted names. An empty table is a setting with the value {}."""
    if prefix.count(".") > MAX_NESTING:
        raise UserError(f"{origin} is nested more than {MAX_NESTING} levels deep.")
    for name, value in table.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, origin, f"{prefix}{name}.")
        else:
            yield Setting(prefix + name, value, origin)


# Values. The message of a ValueError here is a predicate, and the caller puts the setting's name before it.


def typed_value(key: Key, value: Any) -> Any:
    """Converts a value to the key's type where that is unambiguous. Any other value is left for pydantic to refuse."""
    if isinstance(value, FlagArguments):
        value = _flag_value(key, value)
    if key.name == "training.skip_steps":
        return as_step_list(value)
    if isinstance(value, str):
        if key.item_type is str:
            return _split_commas(value)
        if key.item_type in (int, float):
            return [_number_or_text(item) for item in _split_commas(value)]
        if key.name == "training.norm_type" and value == "inf":
            return float("inf")
        return next((choice for choice in key.choices if choice.lower() == value.lower()), value)
    if key.value_type is int and isinstance(value, float) and value.is_integer():
        return int(value)  # TOML parses 1e4 as a float, but it is a natural way to write a count
    if key.holds_tables and isinstance(value, list):
        return [_with_typed_counts(key, table) if isinstance(table, dict) else table for table in value]
    if key.name == "activation_checkpoint.selective_ac_option" and type(value) is int:
        return str(value)
    return value


def _with_typed_counts(key: Key, table: dict[str, Any]) -> dict[str, Any]:
    counts = [field for field in keys_of(key.item_type) if field.value_type is int and field.name in table]
    return table | {field.name: typed_value(field, table[field.name]) for field in counts}


def _flag_value(key: Key, arguments: FlagArguments) -> Any:
    if not arguments:
        if key.value_type is bool:
            return True
        raise ValueError("needs a value")
    if (arguments == ("None",) and "none" not in key.choices) or (arguments == ("none",) and key.optional):
        return key.default
    if get_origin(key.item_type) is list:
        return [_split_commas(argument) for argument in arguments]
    if len(arguments) > 1:
        fix = "join a list with commas" if key.item_type else "quote a value that has spaces"
        raise ValueError(f"takes one value but got {len(arguments)} ({' '.join(arguments)}); {fix}")
    (text,) = arguments
    if not text and key.name.endswith("_path"):
        raise ValueError("is empty, perhaps because a shell variable is not set; write None to unset the key")
    if key.holds_tables:
        try:
            return tomli.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            raise ValueError("takes TOML tables, as in '[{key = \"value\"}]'") from None
    if key.value_type is bool:
        return _BOOLEANS.get(text.lower(), text)
    if key.value_type in (int, float):
        return _number_or_text(text)
    return text


def _number_or_text(text: str) -> int | float | str:
    for number_type in (int, float):
        try:
            return number_type(text)
        except ValueError:
            continue
    return text


def _split_commas(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def step_range(item: str) -> range:
    """Parses a step, or a range such as 1200-1500, which includes both ends."""
    match = re.fullmatch(r"([0-9]{1,18})(?: *- *([0-9]{1,18}))?", item.strip())
    steps = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
    if not steps or steps.start == 0:
        raise ValueError(f"takes steps from 1 on, and ascending ranges such as 1200-1500, not {reprlib.repr(item)}")
    return steps


def as_step_list(value: Any) -> list[str]:
    """Normalizes a number, a comma-separated string or a list of either to the form ["7", "1200-1500"]."""
    text = ",".join(map(str, value if isinstance(value, list) else [value]))
    ranges = (step_range(item) for item in text.split(",") if item.strip())
    return [f"{steps[0]}-{steps[-1]}" if len(steps) > 1 else str(steps[0]) for steps in ranges]


def why_not_a_path(text: str) -> str | None:
    """Returns None for a possible local path. Otherwise returns a message to put after the name of the key."""
    encoded = text.encode(errors="replace")
    longest_name = max(map(len, encoded.split(b"/")))
    if URL_PREFIX.match(text):
        cause = "is a URL. Mount that storage, or use a local copy"
    elif "\0" in text:
        cause = "holds a NUL"
    elif longest_name > MAX_NAME_BYTES:
        cause = f"has a name of {longest_name:,} bytes, and the limit is {MAX_NAME_BYTES}"
    elif len(encoded) > MAX_PATH_BYTES:
        cause = f"is {len(encoded):,} bytes long, and the limit is {MAX_PATH_BYTES:,}"
    else:
        return None
    return f"takes a local path, but {reprlib.repr(without_credentials(text))} {cause}."
