"""Argument parsing for the commands that take more than configuration flags."""

import argparse
import math
from collections.abc import Callable
from typing import Any, NoReturn

from torchtitan.errors import UserError


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(prog=f"torchtitan {command}", description=description, allow_abbrev=False)

    def option(self, name: str, **settings: Any) -> None:
        """Takes dashes and underscores alike, as configuration flags do."""
        self.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), **settings)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\n{self.format_usage().strip()}")


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        value = kind(text)
        if not (low <= value <= high and value < 2**63):
            limit = f"from {low:g} to {high:g}" if high < math.inf else f"at least {low:g}"
            raise argparse.ArgumentTypeError(f"must be {limit}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names the type in its own message
    return parse
