"""Profiler traces and CUDA memory snapshots."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch.profiler import ProfilerAction, profile

from torchtitan._compat.cuda import dump_memory_history, record_memory_history
from torchtitan.config.schema import ProfilingConfig
from torchtitan.distributed.world import World
from torchtitan.utils.log import logger


@contextmanager
def profiling(config: ProfilingConfig, folder: Path, world: World, steps_done: int) -> Iterator[Callable[[int], None]]:
    """Yields the function to call after each step."""
    takes_snapshots = config.enable_memory_snapshot and world.device.type == "cuda"

    def file_in(subfolder: str, step: int | str, name: str) -> str:
        path = folder / subfolder / f"iteration_{step}" / f"rank{world.rank}_{name}"
        path.parent.mkdir(parents=True, exist_ok=True)
        logger.info(f"Writing {path}")
        return str(path)

    def action(steps_since_start: int) -> ProfilerAction:
        steps_left = -(steps_done + steps_since_start + 1) % config.profile_freq
        if steps_left < config.profiler_active:
            return ProfilerAction.RECORD if steps_left else ProfilerAction.RECORD_AND_SAVE
        is_near = steps_left < config.profiler_active + config.profiler_warmup
        return ProfilerAction.WARMUP if is_near else ProfilerAction.NONE

    def save_trace(done: profile) -> None:
        done.export_chrome_trace(file_in(config.save_traces_folder, steps_done + done.step_num, "trace.json"))

    def save_snapshot(step: int | str) -> None:
        dump_memory_history(file_in(config.save_memory_snapshot_folder, step, "memory_snapshot.pickle"))

    def after_step(step: int) -> None:
        if profiler:
            profiler.step()
        if takes_snapshots and step % config.profile_freq == 0:
            save_snapshot(step)

    with ExitStack() as stack:
        profiler = None
        if config.enable_profiling:
            profiler = stack.enter_context(profile(schedule=action, on_trace_ready=save_trace, record_shapes=True))
        if takes_snapshots:
            stack.enter_context(record_memory_history())
        try:
            yield after_step
        except Exception:
            if takes_snapshots:
                save_snapshot("failed")
            raise
