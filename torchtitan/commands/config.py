"""`torchtitan config`: print the resolved configuration. Opens no data and imports no torch."""

import sys
from collections.abc import Sequence

from torchtitan.config.manager import resolve
from torchtitan.config.render import flags_help, to_toml
from torchtitan.log import printable


def main(arguments: Sequence[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        print(f"usage: torchtitan config [flags]\n\n{flags_help()}")
        return 0
    config, notices = resolve(arguments)
    for notice in notices:
        print(printable(notice), file=sys.stderr)
    print(to_toml(config), end="")
    return 0
