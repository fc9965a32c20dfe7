"""`torchtitan config`: print the resolved configuration. Opens no data and imports no torch."""

from collections.abc import Sequence

from torchtitan.commands.arguments import read_config
from torchtitan.config.render import to_toml


def main(arguments: Sequence[str]) -> int:
    print(to_toml(read_config("config", arguments)), end="")
    return 0
