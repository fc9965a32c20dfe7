"""Turns a signal into a request to stop at the next step boundary."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class StopRequest:
    def __init__(self) -> None:
        self.signal_number = 0

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.signal_number = number

    @contextmanager
    def listening(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._note) for number in STOP_SIGNALS if on_main_thread}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
