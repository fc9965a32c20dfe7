"""Loads the user's module, which registers its models, optimizers, config sections and so on when it is imported."""

import importlib
import sys
from pathlib import Path

from torchtitan.errors import UserError
from torchtitan.utils.files import user_path


def import_custom(locations: str) -> None:
    """Import modules by name or file, joined by commas. Errors inside keep their traceback, as it is code to debug."""
    is_one_file = locations.endswith(".py") and user_path(locations).is_file()
    for location in [locations] if is_one_file else filter(None, locations.split(",")):
        _import(location if is_one_file else location.strip())


def _import(location: str) -> None:
    path = user_path(location).resolve()
    is_file = location.endswith(".py")
    name = path.stem if is_file else location
    if is_file and not path.is_file():
        raise UserError(f"experimental.custom_import: {location} does not exist.")
    if not (name.isidentifier() if is_file else all(part.isidentifier() for part in name.split("."))):
        raise UserError(f"experimental.custom_import: {name!r} is not a name that Python can import.")
    folder = str(path.parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UserError(f"experimental.custom_import: there is no module {name}. Name one, or a .py file.") from None
    if is_file and Path(module.__file__ or "").resolve() != path:
        raise UserError(f"experimental.custom_import: another module is named {name} already. Rename {location}.")
