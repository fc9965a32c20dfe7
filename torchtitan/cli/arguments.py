"""Argument parsing for the commands."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from torchtitan.config.manager import resolve
from torchtitan.config.parsing import why_not_a_path
from torchtitan.config.render import exit_on_help
from torchtitan.config.schema import Config
from torchtitan.errors import UserError
from torchtitan.utils.log import printable


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(prog=f"torchtitan {command}", description=description, allow_abbrev=False)
        self.register("type", Path, _local_path)

    def option(self, name: str, **settings: Any) -> None:
        """Takes dashes and underscores alike, as configuration flags do."""
        self.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), **settings)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\n{self.format_usage().strip()}")


def _local_path(text: str) -> Path:
    if problem := why_not_a_path(text):
        raise argparse.ArgumentTypeError(problem)
    return Path(text)


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        value = kind(text)
        if not (low <= value <= high and value < 2**63):
            limit = f"from {low:g} to {high:g}" if high < math.inf else f"at least {low:g}"
            raise argparse.ArgumentTypeError(f"must be {limit}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names the type in its own message
    return parse


def read_config(usage: str, flags: Sequence[str]) -> Config:
    """For commands that take configuration flags. Notices go to standard error, as the output may be piped."""
    exit_on_help(usage, flags)
    config, notices = resolve(flags)
    for notice in notices:
        print(printable(notice), file=sys.stderr)
    return config
