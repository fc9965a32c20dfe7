"""The dump folder, which one job owns."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torchtitan.config.render import to_table, to_toml
from torchtitan.config.schema import Config
from torchtitan.files import owning, write_atomically
from torchtitan.log import log_to_file, logger

_HEADER = b"# The resolved configuration. Each start of a run in this folder writes it anew.\n"
_BESIDE_THE_USERS = "config.resolved.toml"


@contextmanager
def claim_outputs(config: Config) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(owning(config.job.folder, "job.dump_folder"))
        if config.checkpoint.enable and not config.checkpoint.load_only:
            stack.enter_context(owning(config.job.folder / config.checkpoint.folder, "checkpoint.folder"))
        stack.enter_context(log_to_file(config.job.folder / "train.log"))
        yield


def write_config(config: Config) -> None:
    path = config.job.folder / "config.toml"
    if path.exists() and not path.read_bytes().startswith(_HEADER):
        logger.warning(f"{path} was not written by a run, so it is left alone; this run's is {_BESIDE_THE_USERS}.")
        path = path.with_name(_BESIDE_THE_USERS)
    write_atomically(path, _HEADER + to_toml(config).encode())
    if config.job.save_config_file:
        path = config.job.folder / config.job.save_config_file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(to_table(config), indent=2) + "\n")
