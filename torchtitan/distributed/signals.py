"""Turns a signal into a request to stop at the next step boundary."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_ECHO_SECONDS = 1.0  # wrappers such as `timeout` deliver one signal twice


def stop_signals() -> list[signal.Signals]:
    """The signals that stop a job. Under nohup a hang-up is not one, as the job must outlive the terminal."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, *hang_up]


class StopRequest:
    def __init__(self) -> None:
        self.signal_number, self._since = 0, 0.0

    @property
    def cause(self) -> str:
        return signal.Signals(self.signal_number).name if self.signal_number else "a signal to another rank"

    def note(self, number: int, frame: FrameType | None) -> None:
        if number != self.signal_number:
            self.signal_number, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_SECONDS:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait


@contextmanager
def listening_for_stop() -> Iterator[StopRequest]:
    request, on_main_thread = StopRequest(), threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, request.note) for number in stop_signals() if on_main_thread}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def leave_signals_to_parent(worker_id: int) -> None:
    """Shield a loader's worker from a signal to the whole job, which must not kill it before the trainer saves."""

    def end_when_parent_asks() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):  # not on macOS
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=end_when_parent_asks, daemon=True).start()
