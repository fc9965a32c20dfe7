"""Starts the ranks of a single-machine job, and ends them all when one fails.

Unlike torchrun it opens no port, passes on a rank's exit status, shows only the error that came first,
and lets a save that a signal asked for take as long as it needs.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType

from torchtitan.distributed.ranks import LAUNCH_FOLDER, usable_cores
from torchtitan.distributed.signals import stop_signals
from torchtitan.errors import explain
from torchtitan.utils.log import print_error

_LIFELINE = "TORCHTITAN_LAUNCHER_PIPE"
_POLL_SECONDS = 0.05


def launch(command: Sequence[str], world_size: int) -> int:
    """Run a command as every rank, and return the job's exit status."""
    lifeline, held_end = os.pipe()
    ranks: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int, frame: FrameType | None) -> None:
        for rank in ranks:
            rank.send_signal(number)

    before = {number: signal.signal(number, pass_on) for number in stop_signals()}
    with tempfile.TemporaryDirectory(prefix="torchtitan-") as folder:
        shared = {
            "OMP_NUM_THREADS": str(max(1, usable_cores() // world_size)),
            **os.environ,
            "WORLD_SIZE": str(world_size),
            "LOCAL_WORLD_SIZE": str(world_size),
            LAUNCH_FOLDER: folder,
            _LIFELINE: str(lifeline),
        }
        try:
            for index in range(world_size):
                environment = {**shared, "RANK": str(index), "LOCAL_RANK": str(index)}
                # A session of its own, or Ctrl-C would reach it twice: from the terminal and from us.
                ranks.append(subprocess.Popen(command, env=environment, pass_fds=[lifeline], start_new_session=True))
            return _wait(ranks, Path(folder))
        finally:
            for rank in ranks:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(rank.pid, signal.SIGKILL)
                rank.wait()
            for number, handler in before.items():
                signal.signal(number, handler)
            os.close(lifeline)
            os.close(held_end)


def _wait(ranks: list[subprocess.Popen[bytes]], folder: Path) -> int:
    while True:
        statuses = [rank.poll() for rank in ranks]
        if any(statuses):
            return _report_first_failure(statuses, folder)
        if None not in statuses:
            return 0
        time.sleep(_POLL_SECONDS)


def _report_first_failure(statuses: list[int | None], folder: Path) -> int:
    reports = [path.name.split("-") for path in sorted(folder.glob("error-*"))]
    reported = {int(rank) for _, _, rank, _ in reports}
    # A rank that died without a word is the cause; the others only lost their peer.
    for rank, status in enumerate(statuses):
        if status and rank not in reported:
            if status > 0:
                print_error(f"Rank {rank} exited with status {status}.")
                return status
            hint = " The machine may be out of memory." if -status == signal.SIGKILL else ""
            print_error(f"Rank {rank} was killed by {signal.Signals(-status).name}.{hint}")
            return 128 - status
    first = reports[0]
    print_error((folder / "-".join(first)).read_text(encoding="utf-8"))
    return int(first[3])


def report_failure(error: BaseException, rank: int) -> int:
    """Leave this rank's error with the launcher, or print it if there is no launcher. Returns the exit status."""
    message, status = explain(error) or (f"Rank {rank} failed.\n{''.join(traceback.format_exception(error))}", 1)
    if LAUNCH_FOLDER in os.environ:
        draft = Path(os.environ[LAUNCH_FOLDER], f"draft-{rank}")
        draft.write_text(message, encoding="utf-8", errors="backslashreplace")
        draft.rename(draft.with_name(f"error-{time.time_ns():020}-{rank}-{status}"))
    else:
        print_error(message)
    return status


def end_with_launcher() -> None:
    """Exit when the launcher is gone, even if it was killed: its end of the pipe closes then."""

    def watch(pipe: int) -> None:
        os.read(pipe, 1)
        os.killpg(0, signal.SIGKILL)

    if _LIFELINE in os.environ:
        threading.Thread(target=watch, args=[int(os.environ.pop(_LIFELINE))], daemon=True).start()


def exit_now(status: int) -> None:
    """Skip the interpreter's clean-up, which would wait for collectives that can never finish."""
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)
