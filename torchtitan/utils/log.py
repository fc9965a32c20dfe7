"""The product's logger, which prints users' text as text."""

import io
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from rich.console import Console

logger = logging.getLogger("torchtitan")
logger.setLevel(logging.INFO)

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that a file name or a sample cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def allow_any_text() -> None:
    """Let the console print any character. Under an ASCII locale, as in many containers, an accent would raise."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8" if stream.encoding == "ascii" else None, errors="backslashreplace")


class _Formatter(logging.Formatter):
    def __init__(self, prefix: str, time_format: str) -> None:
        super().__init__(datefmt=time_format)
        self.prefix = prefix

    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return f"{self.formatTime(record, self.datefmt)} {self.prefix}{level}{printable(record.getMessage())}"


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: a progress bar replaces the stream while it is shown.
        _print(self.format(record), sys.stdout)


def _print(text: str, stream: TextIO) -> None:
    try:
        print(text, file=stream, flush=True)
    except OSError:
        # Ctrl-C on `train | tee` ends the reader first. The run must still get to save.
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())


def log_to_console(*, shown: bool = True, rank: int = 0) -> None:
    """Replace the logger's handlers by one for standard output, or by none."""
    for old in list(logger.handlers):
        logger.removeHandler(old)
        old.close()
    handler = _ConsoleHandler() if shown else logging.NullHandler()
    handler.setFormatter(_Formatter(f"[rank {rank}] " if rank else "", "%H:%M:%S"))
    logger.addHandler(handler)
    logger.propagate = False


def terminal(*, color: bool = True) -> "Console | None":
    """Where to draw a progress bar, if this rank logs to a terminal. NO_COLOR is honoured by rich."""
    from rich.console import Console

    is_shown = any(isinstance(handler, _ConsoleHandler) for handler in logger.handlers)
    if not (is_shown and sys.stdout.isatty()):
        return None
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, no_color=None if color else True)


class _FileHandler(logging.FileHandler):
    """A log that cannot be written does not end the run, which may still get to save elsewhere."""

    has_failed = False

    def handleError(self, record: logging.LogRecord) -> None:
        if not self.has_failed:
            _print(f"warning: Cannot write {printable(self.baseFilename)}: {sys.exc_info()[1]}", sys.stderr)
        self.has_failed = True


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    handler = _FileHandler(path, encoding="utf-8")
    handler.setFormatter(_Formatter("", "%Y-%m-%d %H:%M:%S"))
    logger.addHandler(handler)
    try:
        yield
    except Exception as error:
        handler.emit(logging.makeLogRecord({"msg": str(error), "levelno": logging.ERROR, "levelname": "ERROR"}))
        raise
    finally:
        logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()


def print_error(message: str) -> None:
    _print(f"error: {printable(message)}", sys.stderr)
