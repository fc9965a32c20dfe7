"""Writes profiler traces and CUDA memory snapshots every profiling.profile_freq steps."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch.profiler import ProfilerAction, profile

from torchtitan._compat.settings import dump_memory_history, record_memory_history
from torchtitan.config.schema import ProfilingConfig
from torchtitan.distributed.world import World
from torchtitan.utils.log import logger


@contextmanager
def profiling(config: ProfilingConfig, folder: Path, world: World, steps_done: int) -> Iterator[Callable[[int], None]]:
    """Yields the function to call after each step. If training fails, a last memory snapshot is written."""
    takes_snapshots = config.enable_memory_snapshot and world.device.type == "cuda"

    def output_path(subfolder: str, step: int | str, name: str) -> str:
        path = folder / subfolder / f"iteration_{step}" / f"rank{world.rank}_{name}"
        path.parent.mkdir(parents=True, exist_ok=True)
        logger.info(f"Writing {path}")
        return str(path)

    def schedule(_steps_profiled: int) -> ProfilerAction:
        """Goes by the run's step, as the profiler's own count is off after a resume or a rollback."""
        steps_until_save = -(steps_done + 1) % config.profile_freq
        if steps_until_save < config.profiler_active:
            return ProfilerAction.RECORD if steps_until_save else ProfilerAction.RECORD_AND_SAVE
        if steps_until_save < config.profiler_active + config.profiler_warmup:
            return ProfilerAction.WARMUP
        return ProfilerAction.NONE

    def save_trace(trace: profile) -> None:
        trace.export_chrome_trace(output_path(config.save_traces_folder, steps_done, "trace.json"))

    def save_snapshot(step: int | str) -> None:
        dump_memory_history(output_path(config.save_memory_snapshot_folder, step, "memory_snapshot.pickle"))

    def after_step(step: int) -> None:
        nonlocal steps_done
        steps_done = step
        if profiler:
            profiler.step()
        if takes_snapshots and step % config.profile_freq == 0:
            save_snapshot(step)

    with ExitStack() as stack:
        profiler = None
        if config.enable_profiling:
            profiler = stack.enter_context(profile(schedule=schedule, on_trace_ready=save_trace, record_shapes=True))
        if takes_snapshots:
            stack.enter_context(record_memory_history())
        try:
            yield after_step
        except Exception:
            if takes_snapshots:
                save_snapshot("failed")
            raise
