"""The configurations that come with the package, which can be named without a path."""

from pathlib import Path

from torchtitan.config.paths import why_not_a_path
from torchtitan.errors import UserError, did_you_mean
from torchtitan.utils.files import user_path

_PACKAGE = Path(__file__).parents[1]
# Inside the package when installed from a wheel, and beside it in a checkout.
_FOLDER = (_PACKAGE if (_PACKAGE / "train_configs").is_dir() else _PACKAGE.parent) / "train_configs"


def find_config(name: str, folder: Path = Path(), key: str = "job.config_file") -> Path:
    """A file of that name, seen from the folder, wins over a shipped one."""
    if problem := why_not_a_path(name):
        raise UserError(f"{key} {problem}")
    path = folder / user_path(name)
    if path.exists():
        return path
    shipped = {file.stem: file for file in sorted(_FOLDER.glob("*.toml"))}
    if name.removesuffix(".toml") in shipped:
        return shipped[name.removesuffix(".toml")]
    hint = did_you_mean(path.stem, shipped)
    raise UserError(f"The config file {path} does not exist. These come with the package: {', '.join(shipped)}.{hint}")
