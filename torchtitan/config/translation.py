"""Turns a setting in any spelling into one of today's, and keeps a list of what it translated."""

import re
from dataclasses import replace
from typing import Any

from torchtitan.config import older_names as older
from torchtitan.config.fields import Key
from torchtitan.config.schema import KEYS
from torchtitan.config.sections import registered_keys
from torchtitan.config.settings import Setting, Words
from torchtitan.config.values import typed_value

_NEVER = 2**62  # an interval in steps that no run reaches
_SCHEDULE, _MICROBATCH_SIZE = "parallelism.pipeline_parallel_schedule", "parallelism.pipeline_parallel_microbatch_size"


def find_key(spelling: str) -> Key | None:
    name = older.RENAMED.get(spelling, spelling)
    return KEYS.get(name) or older.OLDER_KEYS.get(name) or registered_keys().get(name)


def without_negation(setting: Setting) -> Setting:
    """--section.no-key and --no-section.key are --section.key false."""
    name = re.sub(r"(^|\.)no_", r"\1", setting.name, count=1)
    key = find_key(name)
    if name != setting.name and setting.value == Words() and key and key.kind is bool:
        return replace(setting, name=name, value=Words(["false"]))
    return setting


class Translator:
    """Translates older spellings. Its methods raise ValueError, with the end of a sentence about a setting."""

    def __init__(self) -> None:
        self.translated: dict[str, Any] = {}

    def translate(self, setting: Setting, key: Key) -> tuple[str, Any]:
        name, value = key.name, typed_value(key, setting.value)
        if name in older.CONVERTED:
            if not isinstance(value, bool):
                raise ValueError(f"should be true or false, not {value!r}")
            name, convert = older.CONVERTED[name]
            value = convert(value)
        if name != setting.name and name not in older.UNSUPPORTED:
            self.translated[setting.name] = name
        if isinstance(value, list):
            return name, [self._value(name, item) for item in value]
        return name, self._value(name, value)

    def _value(self, name: str, value: Any) -> Any:
        if isinstance(value, str) and value in older.RENAMED_VALUES.get(name, ()):
            self.translated[f"{name} {value}"] = older.RENAMED_VALUES[name][value]
            return older.RENAMED_VALUES[name][value]
        return value

    def settle(self, name: str, settings: dict[str, Setting]) -> None:
        """Rewrite a setting whose meaning depends on the others. `settings` is in the order of precedence."""
        setting, value = settings[name], settings[name].value

        def current(other: str) -> Any:
            return settings[other].value if other in settings else KEYS[other].default

        def becomes(changes: dict[str, Any]) -> None:
            self.translated[f"{setting.name} {value}"] = " and ".join(f"{key} {new}" for key, new in changes.items())
            settings.update({key: replace(setting, value=new) for key, new in changes.items()})

        # What a later file or a flag set wins over what this setting implies.
        later = list(settings)[list(settings).index(name) :]
        overridden = {
            other: current(other) for other in later if other in KEYS and settings[other].origin != setting.origin
        }
        if name in older.OLDER_KEYS:
            del settings[name]
        if name in older.UNSUPPORTED and value not in older.UNSUPPORTED[name][1]:
            feature, idle = older.UNSUPPORTED[name]
            raise ValueError(f"can only be {idle[0]!r}, not {value!r}: there is no support for {feature}")
        if name == older.MICROBATCH_COUNT and value is not None:
            rows, size = current("training.local_batch_size"), settings.get(_MICROBATCH_SIZE)
            in_one_file = size is not None and size.origin == setting.origin
            if _MICROBATCH_SIZE in overridden:
                return
            if type(value) is not int or value < 1 or not isinstance(rows, int | float) or rows % value:
                raise ValueError(f"should divide training.local_batch_size = {rows}, and {value!r} does not")
            if in_one_file and current(_MICROBATCH_SIZE) != rows // value:
                raise ValueError(f"disagrees with {_MICROBATCH_SIZE}, so keep one")
            becomes({_MICROBATCH_SIZE: rows // value})
        elif name == older.INTERVAL_TYPE and value == "seconds":
            seconds = overridden.get("checkpoint.interval_seconds", current("checkpoint.interval"))
            becomes({"checkpoint.interval_seconds": seconds, "checkpoint.interval": _NEVER})
        elif name == older.INTERVAL_TYPE and value != "steps":
            raise ValueError(f"should be 'steps' or 'seconds', not {value!r}")
        elif name == "model.flavor" and isinstance(value, str) and value in older.MASKED_FLAVORS:
            becomes(
                {
                    name: older.MASKED_FLAVORS[value],
                    "training.mask_documents": overridden.get("training.mask_documents", True),
                }
            )
        elif name == _SCHEDULE and value in older.SCHEDULES_FOR_FILES and current(f"{_SCHEDULE}_csv"):
            del settings[name]  # the file is the schedule

    def notices(self) -> list[str]:
        changes = ", ".join(f"{old} → {new}" for old, new in self.translated.items())
        return [f"Older names were translated: {changes}. `torchtitan config` prints today's form."] if changes else []
