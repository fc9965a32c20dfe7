"""Labels runs by the config keys in which they differ."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torchtitan.tools.compare.runs import RunMetrics, escape

_USUAL_SHARE = 0.7  # a value that this share of the runs have is left out of their labels
_MAX_VALUE_LENGTH = 32
_LOCATION_KEYS = ("job.dump_folder", "checkpoint.folder")


def value_text(value: Any) -> str:
    return "unset" if value is None else escape(str(value))


def _brief_text(value: Any) -> str:
    """Leaves out the brackets and the keys of tables, so that a batch size schedule reads 0:4,5120:8."""
    if isinstance(value, dict):
        return ":".join(map(_brief_text, value.values()))
    if isinstance(value, list):
        return ",".join(map(_brief_text, value)) or "none"
    return value_text(value)


def shorten(text: str) -> str:
    """Rounds the numbers of a random search, and keeps the end of a long text, which is where paths differ."""
    if re.fullmatch(r"\d+\.\d{12,}(e-\d+)?", text):
        return f"{float(text):.4g}"
    return text if len(text) <= _MAX_VALUE_LENGTH else "…" + text[1 - _MAX_VALUE_LENGTH :]


class Labels:
    """The keys that differ between those runs that have a config."""

    def __init__(self, runs: Sequence[RunMetrics]) -> None:
        self._configs = configs = {run: run.config for run in runs if run.config}
        all_keys = dict.fromkeys(key for config in configs.values() for key in config if key not in _LOCATION_KEYS)
        counts = {key: Counter(self.text(run, key) for run in configs) for key in all_keys}
        self.keys = [key for key in all_keys if len(counts[key]) > 1]
        self._values_by_text = {self.text(run, key): self.value(run, key) for run in runs for key in self.keys}
        commonest = {key: counts[key].most_common(1)[0] for key in self.keys}
        self.usual = {key: text for key, (text, count) in commonest.items() if count >= _USUAL_SHARE * len(configs)}

    def value(self, run: RunMetrics, key: str) -> Any:
        return (run.config or {}).get(key)

    def text(self, run: RunMetrics, key: str) -> str:
        return value_text(self.value(run, key))

    def short_key(self, key: str) -> str:
        """The key's last part, unless that is ambiguous or says too little."""
        leaf = key.rpartition(".")[2]
        is_shared = sum(other.rpartition(".")[2] == leaf for other in self.keys) > 1
        return escape(key if is_shared or leaf in ("name", "enable", "decay", "mode", "freq") else leaf)

    def setting(self, key: str, text: str) -> str:
        return f"{self.short_key(key)}={shorten(_brief_text(self._values_by_text[text]))}"

    def label(self, run: RunMetrics) -> str:
        """The run's values of the keys, except for the usual ones."""
        texts = {key: self.text(run, key) for key in self.keys if run.config}
        return " ".join(self.setting(key, text) for key, text in texts.items() if text != self.usual.get(key))

    def independent_keys(self) -> list[str]:
        """Leaves out the keys whose values follow from the others', as model.n_heads often does from model.dim."""

        def distinct(*keys: str) -> int:
            return len({tuple(self.text(run, key) for key in keys) for run in self._configs})

        kept: list[str] = []
        for key in sorted(self.keys, key=distinct):
            if distinct(*kept, key) > distinct(*kept):
                kept.append(key)
        return kept
