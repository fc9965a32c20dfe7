"""Garbage collection at fixed steps. Left alone, each rank pauses at a different one and stalls the rest."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor

from torchtitan.utils.log import logger


@contextmanager
def collecting_every(steps: int, *, debug: bool) -> Iterator[Callable[[int], None]]:
    """Yields the function to call after each step."""

    def after_step(step: int) -> None:
        if debug:
            _collect_and_report()
        elif step % steps == 0:
            gc.collect()

    with ExitStack() as undo:
        undo.callback(gc.enable if gc.isenabled() else gc.disable)
        undo.callback(gc.unfreeze)
        gc.freeze()  # what exists by now stays for the run, and need not be scanned again
        gc.disable()
        yield after_step


def _collect_and_report() -> None:
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(0)
    if tensors := sum(issubclass(type(item), Tensor) for item in gc.garbage):
        logger.warning(f"{tensors} tensors were kept alive by reference cycles.")
    gc.garbage.clear()
    gc.collect()
