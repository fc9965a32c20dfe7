"""The `torchtitan` logger and its handlers for the console and for train.log. Control characters are escaped."""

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
    """Escapes control characters, so that a file name or a data sample cannot send commands to the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def allow_unicode_output() -> None:
    """Lets the console print any character. In an ASCII locale, as in many containers, printing "é" would raise."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = "utf-8" if stream.encoding == "ascii" else stream.encoding
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


class _Formatter(logging.Formatter):
    def __init__(self, prefix: str, time_format: str) -> None:
        super().__init__(datefmt=time_format)
        self.prefix = prefix

    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return f"{self.formatTime(record, self.datefmt)} {self.prefix}{level}{printable(record.getMessage())}"


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Look up sys.stdout each time, because a progress bar replaces it while the bar is shown.
        _print(self.format(record), sys.stdout)


def _print(text: str, stream: TextIO) -> None:
    try:
        print(text, file=stream, flush=True)
    except OSError:
        # Ctrl-C on `train | tee` kills tee first. Discard further output, so that the run can still checkpoint.
        with open(os.devnull, "w") as devnull:  # noqa: PTH123
            os.dup2(devnull.fileno(), stream.fileno())


def log_to_console(*, shown: bool = True, rank: int = 0) -> None:
    """Replaces the logger's handlers with one that prints to standard output, or silences the logger."""
    for old in list(logger.handlers):
        logger.removeHandler(old)
        old.close()
    handler = _ConsoleHandler() if shown else logging.NullHandler()
    handler.setFormatter(_Formatter(f"[rank {rank}] " if rank else "", "%H:%M:%S"))
    logger.addHandler(handler)
    logger.propagate = False


def terminal(*, color: bool = True) -> "Console | None":
    """Returns a console for progress bars, or None if this rank does not log to a terminal. It honours NO_COLOR."""
    from rich.console import Console

    is_shown = any(isinstance(handler, _ConsoleHandler) for handler in logger.handlers)
    if not (is_shown and sys.stdout.isatty()):
        return None
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, no_color=None if color else True)


class _FileHandler(logging.FileHandler):
    """Warns once if the file cannot be written. The run continues, since its checkpoints may be on another disk."""

    has_failed = False

    def handleError(self, record: logging.LogRecord) -> None:
        if not self.has_failed:
            _print(f"warning: Cannot write {printable(self.baseFilename)}: {sys.exc_info()[1]}", sys.stderr)
        self.has_failed = True


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Also writes the log to a file, including the error that ends the run."""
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
