"""Resolves a configuration: defaults, then the TOML file, then flags."""

import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from torchtitan.config.checks import DATASET_KEYS, conflicts
from torchtitan.config.fields import keys_of
from torchtitan.config.older_names import RENAMED
from torchtitan.config.paths import why_not_a_path
from torchtitan.config.schema import KEYS, Config
from torchtitan.config.sections import REGISTERED, registered_keys, section_names
from torchtitan.config.settings import Setting, Words, flatten, read_files, read_flags
from torchtitan.config.shipped import find_config
from torchtitan.config.translation import Translator, find_key, without_negation
from torchtitan.config.values import typed_value
from torchtitan.errors import UserError, did_you_mean, refuse
from torchtitan.utils.extensions import import_custom

_PLUGIN = "experimental.custom_import"
_SOURCES = "training.sources"
_LENGTHS = ("training.steps", "training.max_tokens", "training.epochs")
_LONGEST_TIMEOUT = 10**9  # 31 years; a deadline in nanoseconds overflows at about 7e9
_MAX_SUGGESTIONS = 50  # each one costs a search, and a wrong file can have thousands of keys


def load_config(arguments: Sequence[str] = (), overrides: Mapping[str, Any] | None = None) -> Config:
    """The configuration that these flags ask for. `overrides` maps dotted keys to values, and wins."""
    return resolve(arguments, overrides)[0]


def resolve(arguments: Sequence[str], overrides: Mapping[str, Any] | None = None) -> tuple[Config, list[str]]:
    """The configuration, and notices of what was translated on the way."""
    given = [read_flags(arguments), list(flatten(overrides or {}, "overrides"))]
    files = _config_files(given)
    _import_plugin([*files, *given])
    resolver = _Resolver()
    for settings in files:
        resolver.add(settings, last_repeat_wins=False)
    for settings in given:
        resolver.add(settings, last_repeat_wins=True)
    return resolver.finish()


def _config_files(given: list[list[Setting]]) -> list[list[Setting]]:
    values = [setting.value for layer in given for setting in layer if setting.name == "job.config_file"]
    paths = list(dict.fromkeys(value[0] if isinstance(value, Words) else value for value in values if value))
    if len(paths) > 1:
        raise UserError(f"Two config files were given, {paths[0]} and {paths[1]}. Let one extend the other.")
    return read_files(find_config(str(paths[0]))) if paths else []


def _import_plugin(layers: list[list[Setting]]) -> None:
    """Import experimental.custom_import before any other key is read, as it may register sections."""
    location = ""
    for setting in (setting for layer in layers for setting in layer if setting.name == _PLUGIN):
        with suppress(ValueError):  # a bad value is reported with those of the other keys
            location = typed_value(KEYS[_PLUGIN], setting.value)
    if isinstance(location, str) and not why_not_a_path(location):
        import_custom(location)


class _Resolver:
    def __init__(self) -> None:
        self.sections = section_names()
        self.settings: dict[str, Setting] = {}
        self.problems: list[str] = []
        self.notices: list[str] = []
        self.translator = Translator()

    @contextmanager
    def _noting_problems(self, setting: Setting) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.problems.append(f"{_place(setting)} {error}" + "." * (str(error)[-1] not in ".?"))

    def add(self, layer: list[Setting], *, last_repeat_wins: bool) -> None:
        """Lay one file, or the flags, over what came before."""
        own: dict[str, Setting] = {}
        for setting in map(without_negation, layer):
            if setting.name in self.sections and setting.value == {}:
                continue
            with self._noting_problems(setting):
                key = find_key(setting.name)
                if key is None:
                    hint = _nearest_key(setting.name) if len(self.problems) < _MAX_SUGGESTIONS else ""
                    raise ValueError(f"is not a known key.{hint}")
                name, value = self.translator.translate(setting, key)
                if not last_repeat_wins and name in own and own[name].value != value:
                    raise ValueError(f"disagrees with {own[name].name}; both mean {name}, so keep one")
                self.settings.pop(name, None)  # so that the dictionary stays in the order of precedence
                self.settings[name] = own[name] = replace(setting, value=value)
        self._replace_inherited_data(own)
        if len(lengths := _lengths_in(own)) > 1:
            others = " and ".join(lengths[:-1])
            self.problems.append(f"{_place(own[lengths[-1]])} gives the run's length, as does {others}. Keep one.")

    def _replace_inherited_data(self, own: dict[str, Setting]) -> None:
        """The data is one dataset or a mix. A layer that names one kind drops all that it inherits of the other."""
        inherited = {name: setting.value for name, setting in self.settings.items() if name not in own}
        named = [name for name in (_SOURCES, "training.dataset_path", "training.dataset") if name in own]
        chosen = next((name for name in named if own[name].value), None)
        if chosen == _SOURCES or (chosen and inherited.get(_SOURCES)):
            dropped = [name for name in (_SOURCES, *DATASET_KEYS) if name in inherited]
            for name in dropped:
                del self.settings[name]
            if noted := ", ".join(name for name in dropped if inherited[name] != KEYS[name].default):
                self.notices.append(f"{_place(own[chosen])} replaces the inherited {noted}.")

    def _keep_latest_length(self) -> None:
        lengths = _lengths_in(self.settings)
        for name in lengths[:-1]:
            del self.settings[name]
            self.notices.append(f"{_place(self.settings[lengths[-1]])} replaces the inherited {name}.")

    def _cut_timeouts(self, config: Config) -> Config:
        for name in KEYS:
            if name.endswith("_timeout_seconds") and config.value_of(name) > _LONGEST_TIMEOUT:
                self.notices.append(f"{name} is cut to {_LONGEST_TIMEOUT:,}, as a later deadline may overflow.")
                config = config.with_values({name: _LONGEST_TIMEOUT})
        return config

    def finish(self) -> tuple[Config, list[str]]:
        self._keep_latest_length()
        for name, setting in list(self.settings.items()):
            with self._noting_problems(setting):
                self.translator.settle(name, self.settings)
        values = {name: setting.value for name, setting in self.settings.items() if name in KEYS}
        try:
            config = Config.model_validate(_nested(values))
        except ValidationError as error:
            for detail in error.errors():
                path = ".".join(map(str, detail["loc"]))
                name = next(name for name in self.settings if f"{path}.".startswith(f"{name}."))
                self.problems.append(self._explain(name, path, detail))
                values.pop(name, None)
            config = Config.model_validate(_nested(values))  # the rest, so that its conflicts are listed too
        config = self._with_registered_sections(config)
        self.problems += conflicts(config)
        refuse(self.problems)
        return self._cut_timeouts(config), [*self.translator.notices(), *self.notices]

    def _with_registered_sections(self, config: Config) -> Config:
        for section_name, section in REGISTERED.items():
            values = {}
            for name in filter(self.settings.__contains__, section.keys):
                try:
                    values[name.partition(".")[2]] = section.validate(name, self.settings[name].value)
                except ValidationError as error:
                    self.problems.append(self._explain(name, name, error.errors()[0]))
            try:
                config = config.with_section(section_name, section.kind(**values))
            except ValueError as error:  # from the class's own checks
                cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
                refuse([*self.problems, f"[{section_name}] is refused by {section.kind.__name__}: {cause}"])
        return config

    def _explain(self, name: str, path: str, detail: Any) -> str:
        key, place = (KEYS | registered_keys())[name], _place(self.settings[name]) + path.removeprefix(name)
        if detail["type"] == "extra_forbidden":
            fields = (field.name for field in keys_of(key.item_kind))
            return f"{place} is not a known key.{did_you_mean(str(detail['loc'][-1]), fields)}"
        if detail["type"] == "missing":
            return f"{place} is missing."
        rule = re.sub(r"^(Input|String) should", "should", detail["msg"])
        rule = re.sub(r"\d{13,}|0\.0{12,}\d+", lambda number: f"{float(number[0]):g}", rule)
        hint = did_you_mean(str(detail["input"]), key.choices) if key.choices else ""
        return f"{place} {rule}, not {reprlib.repr(detail['input'])}.{hint}"


def _lengths_in(settings: dict[str, Setting]) -> list[str]:
    return [name for name, setting in settings.items() if name in _LENGTHS and setting.value is not None]


def _place(setting: Setting) -> str:
    return setting.origin if setting.origin.startswith("--") else f"{setting.origin}: {setting.name}"


def _nearest_key(name: str) -> str:
    keys, sections = [*KEYS, *registered_keys()], section_names()
    if name in sections:
        return " It is a section; `torchtitan config --help` lists the keys."
    leaf = name.rpartition(".")[2]
    in_another_section = [key for key in keys if key.endswith(f".{leaf}")]
    if len(in_another_section) == 1:
        hint = f" Did you mean {in_another_section[0]}?"
    else:
        hint = did_you_mean(name, in_another_section) or did_you_mean(name, [*keys, *RENAMED, *sections])
    if "." in name and name.partition(".")[0] not in sections:
        hint += f" If a plug-in registers that section, name it in {_PLUGIN}."
    return hint


def _nested(values: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in values.items():
        *sections, leaf = name.split(".")
        table = tree
        for section in sections:
            table = table.setdefault(section, {})
        table[leaf] = value
    return tree
