"""`torchtitan config`: print the resolved configuration. Opens no data and imports no torch."""

from collections.abc import Sequence

from torchtitan.cli.arguments import read_config
from torchtitan.config.render import json_schema, reference, to_toml
from torchtitan.errors import UserError


def main(arguments: Sequence[str]) -> int:
    for flag, describe in (("--schema", json_schema), ("--reference", reference)):
        if flag in arguments:
            if len(arguments) > 1:
                raise UserError(f"{flag} describes all keys, and takes no other flag.")
            print(describe(), end="")
            return 0
    print(to_toml(read_config("config [--schema | --reference]", arguments)), end="")
    return 0
