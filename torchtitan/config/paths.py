"""Which keys are local paths, and what cannot be one."""

import re
import reprlib
from collections.abc import Iterator

from torchtitan.config.schema import KEYS, Config

MAX_NAME_BYTES, MAX_PATH_BYTES = 255, 4095  # Linux's limits
_URL = re.compile(r"([\w+.-]+::)*[A-Za-z][\w+.-]*://")
_PATH_KEY = re.compile(r".*[._](folder|path|file|file_prefix|csv|template)|experimental\.custom_import")


def why_not_a_path(text: str) -> str | None:
    """The end of a sentence about the key or argument that holds the text."""
    raw = text.encode(errors="replace")
    longest = max(map(len, raw.split(b"/")))
    if _URL.match(text):
        cause = "is a URL. Mount that storage, or use a local copy"
    elif "\0" in text:
        cause = "holds a NUL"
    elif longest > MAX_NAME_BYTES:
        cause = f"has a name of {longest:,} bytes, and the limit is {MAX_NAME_BYTES}"
    elif len(raw) > MAX_PATH_BYTES:
        cause = f"is {len(raw):,} bytes long, and the limit is {MAX_PATH_BYTES:,}"
    else:
        return None
    return f"takes a local path, but {reprlib.repr(text)} {cause}."


def path_problems(config: Config) -> Iterator[str]:
    for name in filter(_PATH_KEY.fullmatch, KEYS):
        value = config.value_of(name)
        if isinstance(value, str) and not name.endswith(".dataset_path") and (problem := why_not_a_path(value)):
            yield f"{name} {problem}"
    sources = {f"training.sources.{index}": source for index, source in enumerate(config.training.sources)}
    for section, data in {"training": config.training, "validation": config.validation, **sources}.items():
        path = data.dataset_path or ""
        if data.dataset == "local" and (problem := why_not_a_path(path)):
            hint = f' To stream it, set {section}.dataset to "hf:json" or "hf:parquet".' if _URL.match(path) else ""
            yield f"{section}.dataset_path {problem}{hint}"
