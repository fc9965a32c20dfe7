"""Resolves files and flags into a `Config`, and reports all their problems in one error.

Settings are applied in layers, each overriding those before it: the schema's defaults, each file of the `extends`
chain, the flags, and the `overrides` of a script.
"""

import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from torchtitan.config.checks import DATASET_KEYS, conflicts
from torchtitan.config.family_keys import family_keys
from torchtitan.config.fields import Key, keys_of
from torchtitan.config.parsing import (
    FlagArguments,
    Setting,
    find_config,
    flatten,
    read_config_files,
    read_flags,
    typed_value,
    why_not_a_path,
)
from torchtitan.config.schema import KEYS, Config
from torchtitan.config.sections import REGISTERED, registered_keys, section_names
from torchtitan.config.upstream import RENAMED, UPSTREAM_ONLY_KEYS, Translator
from torchtitan.errors import UserError, did_you_mean, refuse
from torchtitan.utils.plugins import import_custom
from torchtitan.utils.remote import set_timeout
from torchtitan.utils.remote.credentials import without_credentials

_PLUGIN_KEY = "experimental.custom_import"
_SOURCES_KEY = "training.sources"
_LENGTH_KEYS = ("training.steps", "training.max_tokens", "training.epochs")
_BATCH_KEYS = ("training.global_batch_size", "training.batch_schedule")
_MAX_TIMEOUT_SECONDS = 10**9  # 31 years; a deadline in nanoseconds overflows at about 7e9 seconds
_MAX_SUGGESTIONS = 50  # each costs a search, and a file passed by mistake can have thousands of keys


def load_config(arguments: Sequence[str] = (), overrides: Mapping[str, Any] | None = None) -> Config:
    """Builds the config from command-line flags. `overrides` maps dotted keys to values, and overrides the flags."""
    return resolve(arguments, overrides)[0]


def resolve(arguments: Sequence[str], overrides: Mapping[str, Any] | None = None) -> tuple[Config, list[str]]:
    """Like `load_config`, but also returns notices of the settings that were translated, replaced or capped."""
    flag_layers = [read_flags(arguments), list(flatten(overrides or {}, "overrides"))]
    file_layers = _read_file_layers(flag_layers)
    _import_plugins([*file_layers, *flag_layers])
    resolver = _Resolver(family=_early_value("model.name", [*file_layers, *flag_layers]))
    for layer in file_layers:
        resolver.add_layer(layer, last_repeat_wins=False)
    for layer in flag_layers:
        resolver.add_layer(layer, last_repeat_wins=True)
    config, notices = resolver.finish()
    if config.sets("comm.storage_timeout_seconds"):  # here, so that it holds from any command's first request on
        set_timeout(config.comm.storage_timeout_seconds)
    return config, notices


def _read_file_layers(flag_layers: list[list[Setting]]) -> list[list[Setting]]:
    values = [setting.value for layer in flag_layers for setting in layer if setting.name == "job.config_file"]
    paths = list(dict.fromkeys(value[0] if isinstance(value, FlagArguments) else value for value in values if value))
    if len(paths) > 1:
        raise UserError(f"Two config files were given, {paths[0]} and {paths[1]}. Let one extend the other.")
    return read_config_files(find_config(str(paths[0]))) if paths else []


def import_plugins_of(arguments: Sequence[str]) -> None:
    """Imports the plugins that these flags or their config file name, without reading any other key."""
    flag_layers = [read_flags(arguments)]
    _import_plugins([*_read_file_layers(flag_layers), *flag_layers])


def _import_plugins(layers: list[list[Setting]]) -> None:
    """Imports experimental.custom_import before any other key is read, because a plugin may register sections."""
    location = _early_value(_PLUGIN_KEY, layers)
    if not why_not_a_path(location):
        import_custom(location)


def _early_value(name: str, layers: list[list[Setting]]) -> str:
    """The value of a key that decides which other keys exist. A bad value is reported later, with the others."""
    value = ""
    for setting in (setting for layer in layers for setting in layer if setting.name == name):
        with suppress(ValueError):
            value = typed_value(KEYS[name], setting.value)
    return value if isinstance(value, str) else ""


class _Resolver:
    """Merges the layers, and collects problems instead of stopping at the first."""

    def __init__(self, family: str) -> None:
        self.family = family
        self.sections = section_names()
        self.settings: dict[str, Setting] = {}  # by current key name, from the lowest precedence to the highest
        self.problems: list[str] = []
        self.notices: list[str] = []
        self.translator = Translator()

    @contextmanager
    def _collecting_problems(self, setting: Setting) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            period = "" if str(error).endswith((".", "?")) else "."
            self.problems.append(f"{_describe(setting)} {error}{period}")

    def add_layer(self, layer: list[Setting], *, last_repeat_wins: bool) -> None:
        """Applies one file, or the flags. A file must not give one key two values under different spellings."""
        added: dict[str, Setting] = {}
        for setting in (_expand_negation(each, self.family) for each in layer):
            if setting.name in self.sections and setting.value == {}:
                continue  # an empty table
            with self._collecting_problems(setting):
                key = _find_key(setting.name, self.family)
                if key is None:
                    hint = _suggest_key(setting.name) if len(self.problems) < _MAX_SUGGESTIONS else ""
                    raise ValueError(f"is not a known key.{hint}")
                name, value = self.translator.translate(setting, key)
                if not last_repeat_wins and name in added and added[name].value != value:
                    raise ValueError(f"disagrees with {added[name].name}; both mean {name}, so keep one")
                self.settings.pop(name, None)  # reinserting keeps the dict in order of precedence
                self.settings[name] = added[name] = replace(setting, value=value)
        self._replace_inherited_data(added)
        self._replace_inherited_batch_size(added)
        if len(lengths := _length_keys_in(added)) > 1:
            others = " and ".join(lengths[:-1])
            last = _describe(added[lengths[-1]])
            self.problems.append(f"{last} gives the run's length, as does {others}. Keep one.")

    def _replace_inherited_data(self, added: dict[str, Setting]) -> None:
        """Training data is either one dataset or a mix. A layer that sets one drops the other's inherited keys."""
        inherited = {name: setting.value for name, setting in self.settings.items() if name not in added}
        candidates = (_SOURCES_KEY, "training.dataset_path", "training.dataset")
        chosen = next((name for name in candidates if name in added and added[name].value), None)
        if chosen == _SOURCES_KEY or (chosen and inherited.get(_SOURCES_KEY)):
            dropped = [name for name in (_SOURCES_KEY, *DATASET_KEYS) if name in inherited]
            for name in dropped:
                del self.settings[name]
            if non_default := [name for name in dropped if inherited[name] != KEYS[name].default]:
                self.notices.append(f"{_describe(added[chosen])} replaces the inherited {', '.join(non_default)}.")

    def _replace_inherited_batch_size(self, added: dict[str, Setting]) -> None:
        """The batch size is either fixed or scheduled. A layer that sets one drops the other, if it is inherited."""
        given = [name for name in self.settings if name in _BATCH_KEYS]
        given = [name for name in given if self.settings[name].value != KEYS[name].default]
        if len(given) == len(_BATCH_KEYS) and given[0] not in added and given[1] in added:
            del self.settings[given[0]]
            self.notices.append(f"{_describe(added[given[1]])} replaces the inherited {given[0]}.")

    def finish(self) -> tuple[Config, list[str]]:
        self._keep_last_length_key()
        for name, setting in list(self.settings.items()):
            with self._collecting_problems(setting):
                self.translator.translate_dependent(name, self.settings)
        config = self._add_registered_sections(self._add_family_keys(self._validate_built_in_keys()))
        self.problems += conflicts(config)
        refuse(map(without_credentials, self.problems))
        config = self._cap_timeouts(config)
        return config, [*self.translator.notices(), *self.notices]

    def _keep_last_length_key(self) -> None:
        lengths = _length_keys_in(self.settings)
        for name in lengths[:-1]:
            del self.settings[name]
            self.notices.append(f"{_describe(self.settings[lengths[-1]])} replaces the inherited {name}.")

    def _validate_built_in_keys(self) -> Config:
        """Invalid values are reported and replaced by defaults, so that the other keys can still be checked."""
        values = {name: setting.value for name, setting in self.settings.items() if name in KEYS}
        try:
            return Config.model_validate(_as_tables(values))
        except ValidationError as error:
            for detail in error.errors():
                path = ".".join(map(str, detail["loc"]))  # may lead into a list, as in training.sources.0.weight
                name = next(name for name in self.settings if f"{path}.".startswith(f"{name}."))
                self.problems.append(self._explain(name, path, detail))
                values.pop(name, None)
            return Config.model_validate(_as_tables(values))

    def _add_family_keys(self, config: Config) -> Config:
        for name, setting in self.settings.items():
            if name.startswith("model.") and name not in KEYS and setting.value is not None:
                try:
                    config = config.with_values({name: family_keys(self.family)[name].validate(setting.value)})
                except ValidationError as error:
                    self.problems.append(self._explain(name, name, error.errors()[0]))
        return config

    def _add_registered_sections(self, config: Config) -> Config:
        for section_name, section in REGISTERED.items():
            values = {}
            for name in (name for name in section.keys if name in self.settings):
                try:
                    values[name.partition(".")[2]] = section.validate(name, self.settings[name].value)
                except ValidationError as error:
                    self.problems.append(self._explain(name, name, error.errors()[0]))
            try:
                config = config.with_section(section_name, section.options_type(**values))
            except ValueError as error:  # from the class's own validation
                cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
                refuse([*self.problems, f"[{section_name}] is refused by {section.options_type.__name__}: {cause}"])
        return config

    def _cap_timeouts(self, config: Config) -> Config:
        for name in KEYS:
            if name.endswith("_timeout_seconds") and config.value_of(name) > _MAX_TIMEOUT_SECONDS:
                self.notices.append(f"{name} is capped at {_MAX_TIMEOUT_SECONDS:,}, as a later deadline may overflow.")
                config = config.with_values({name: _MAX_TIMEOUT_SECONDS})
        return config

    def _explain(self, name: str, path: str, detail: Any) -> str:
        """Rewrites one of pydantic's errors as a sentence about the setting."""
        key = _find_key(name, self.family)
        assert key is not None
        subject = _describe(self.settings[name]) + path.removeprefix(name)
        if detail["type"] == "extra_forbidden":
            fields = (field.name for field in keys_of(key.item_type))
            return f"{subject} is not a known key.{did_you_mean(str(detail['loc'][-1]), fields)}"
        if detail["type"] == "missing":
            return f"{subject} is missing."
        rule = re.sub(r"^(Input|String) should", "should", detail["msg"])
        rule = re.sub(r"\d{13,}|0\.0{12,}\d+", lambda number: f"{float(number[0]):g}", rule)  # 1e+30, not 31 digits
        hint = did_you_mean(str(detail["input"]), key.choices) if key.choices else ""
        return f"{subject} {rule}, not {reprlib.repr(detail['input'])}.{hint}"


def _find_key(spelling: str, family: str) -> Key | None:
    name = RENAMED.get(spelling, spelling)
    key = KEYS.get(name) or UPSTREAM_ONLY_KEYS.get(name) or registered_keys().get(name)
    if key is None and name.startswith("model.") and (declared := family_keys(family).get(name)):
        return declared.key
    return key


def _expand_negation(setting: Setting, family: str) -> Setting:
    """Rewrites --section.no-key and --no-section.key as --section.key false."""
    name = re.sub(r"(^|\.)no_", r"\1", setting.name, count=1)
    key = _find_key(name, family)
    if name != setting.name and setting.value == FlagArguments() and key and key.value_type is bool:
        return replace(setting, name=name, value=FlagArguments(["false"]))
    return setting


def _length_keys_in(settings: dict[str, Setting]) -> list[str]:
    return [name for name, setting in settings.items() if name in _LENGTH_KEYS and setting.value is not None]


def _describe(setting: Setting) -> str:
    """The subject of a message about a setting: its flag, or its file and key."""
    return setting.origin if setting.origin.startswith("--") else f"{setting.origin}: {setting.name}"


def _suggest_key(name: str) -> str:
    sections = section_names()
    if name in sections:
        return " It is a section; `torchtitan config --help` lists the keys."
    keys = [*KEYS, *registered_keys(), *family_keys()]
    leaf = name.rpartition(".")[2]
    in_another_section = [key for key in keys if key.endswith(f".{leaf}")]
    if len(in_another_section) == 1:
        hint = f" Did you mean {in_another_section[0]}?"
    else:
        hint = did_you_mean(name, in_another_section) or did_you_mean(name, [*keys, *RENAMED, *sections])
    if "." in name and name.partition(".")[0] not in sections:
        hint += f" If a plugin registers that section, name the plugin in {_PLUGIN_KEY}."
    return hint


def _as_tables(values: dict[str, Any]) -> dict[str, Any]:
    """Turns dotted keys into nested dicts."""
    root: dict[str, Any] = {}
    for name, value in values.items():
        *sections, leaf = name.split(".")
        table = root
        for section in sections:
            table = table.setdefault(section, {})
        table[leaf] = value
    return root
