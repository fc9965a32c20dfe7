"""Checks that every rank can reach the run's URLs, and measures how fast each node uploads."""

import os
import re
import secrets
import time
from collections.abc import Iterator

from torchtitan.config.schema import Config
from torchtitan.errors import UserError
from torchtitan.tools.check.probes import Finding, Prober
from torchtitan.tools.check.storage import FILE_PREFIX, gibibytes
from torchtitan.utils.files import MEBIBYTE
from torchtitan.utils.remote import Url, is_url

_UPLOAD_MEBIBYTES = (1, 4, 16, 64)
_ENOUGH_SECONDS = 1  # an upload that takes this long is not followed by a larger one
_FIX = "Give every machine the same endpoint and credentials, as in AWS_ENDPOINT_URL and AWS_ACCESS_KEY_ID."


def urls_of(config: Config) -> dict[str, Url]:
    """The keys that hold a URL, other than those of streams."""
    texts = {f"checkpoint.{name}": getattr(config.checkpoint, name) for name in ("folder", "initial_load_path")}
    sources = {f"training.sources.{index}": source for index, source in enumerate(config.training.sources)}
    validation = {"validation": config.validation} if config.validation.enable else {}
    for section, data in {"training": config.training, **sources, **validation}.items():
        if not data.is_streamed:
            texts[f"{section}.dataset_path"] = data.dataset_path
    return {key: Url(text) for key, text in texts.items() if is_url(text)}


def check_access(prober: Prober, config: Config) -> Iterator[Finding]:
    urls = urls_of(config)

    def probe() -> None:
        for key, url in urls.items():
            if key == "checkpoint.folder":
                url.check_access(key, write=config.checkpoint.saves)
            else:
                _read_one_object(key, url)

    prober.run(probe, _FIX)
    if urls:
        yield Finding("ok", "\n".join(f"All ranks have access to {url} ({key})." for key, url in urls.items()))


def _read_one_object(key: str, url: Url) -> None:
    """`url` is a prefix, an object, a glob, or the common part of the names of Megatron's two files."""
    url.check_access(key)
    found = url.scan(recursive=True, limit=1)
    if not found:
        stem = f"{url.protocol}://{re.split(r'[*?[]', url.path)[0]}"
        siblings = Url(f"{stem}*").parent.scan()
        found = [info for info in siblings if str(info.url).startswith(stem)][:1]
    if found and found[0].is_dir:
        found = found[0].url.scan(recursive=True, limit=1)
    if found:
        found[0].url.read_range(0, 1)
    elif key != "checkpoint.initial_load_path":  # which is not needed once the run has its own checkpoint
        raise UserError(f"{key}: there is nothing at {url}")


def check_upload_speed(prober: Prober, config: Config, checkpoint_bytes: int) -> Iterator[Finding]:
    """All ranks upload at once, as in a save, so that they compete for each node's link and for the server."""
    folder = config.checkpoint_folder

    def measure() -> tuple[int, float] | None:
        if not isinstance(folder, Url) or not config.checkpoint.saves:
            return None
        target, block = folder / f"{FILE_PREFIX}{secrets.token_hex(8)}", os.urandom(MEBIBYTE)
        try:
            for count in _UPLOAD_MEBIBYTES:
                started = time.monotonic()
                target.write([block] * count)
                seconds = time.monotonic() - started
                if seconds > _ENOUGH_SECONDS:
                    break
        finally:
            target.unlink()
        return prober.ranks.rank - prober.ranks.local_rank, count * MEBIBYTE / seconds

    results = prober.run(measure, "Check the machine's network. If it is only slow, increase --timeout.")
    nodes: dict[int, dict[int, float]] = {}  # each rank's bytes per second, by the node's first rank
    for rank, result in enumerate(results):
        if result:
            nodes.setdefault(result[0], {})[rank] = result[1]
    if not nodes:
        return
    by_speed = sorted(nodes.values(), key=lambda speeds: sum(speeds.values()))
    slowest, fastest = (sum(speeds.values()) for speeds in (by_speed[0], by_speed[-1]))
    text = f"{slowest / 1e6:,.1f} MB/s from {prober.describe(list(by_speed[0]))}"
    if len(nodes) > 1:
        text += f", the slowest of {len(nodes)} nodes. The fastest has {fastest / 1e6:,.1f} MB/s"
    seconds = checkpoint_bytes / len(nodes) / slowest
    text += f". A checkpoint of {gibibytes(checkpoint_bytes)} takes about {seconds:,.0f} s."
    if seconds > config.comm.file_timeout_seconds:
        yield Finding("warning", f"{text} Use a bucket nearer to the machines, or raise comm.file_timeout_seconds.")
    else:
        yield Finding("ok", text)
