"""Runs the checks in turn, and prints what they find."""

import textwrap
from collections.abc import Iterator

import torch

from torchtitan.config.schema import Config
from torchtitan.distributed.device import available_device_type
from torchtitan.distributed.machine import raise_descriptor_limit
from torchtitan.distributed.ranks import Ranks, use_loopback_only
from torchtitan.errors import JobError
from torchtitan.run import Run
from torchtitan.tools.check.findings import Finding
from torchtitan.tools.check.machines import Devices, check_configuration, check_descriptors, check_versions
from torchtitan.tools.check.meeting import Meeting, ProbeFailed
from torchtitan.tools.check.network import check_network
from torchtitan.tools.check.speed import check_speed
from torchtitan.tools.check.storage import check_room, check_shared
from torchtitan.tools.estimate.weights import WeightCounts, meta_model
from torchtitan.utils.log import printable

_LEVEL_WIDTH, _TOPIC_WIDTH = 9, 19


def run_checks(config: Config, ranks: Ranks, timeout: float) -> None:
    """Raises on every rank if there is a fault."""
    run, device_type = Run(config), available_device_type()
    plan = run.plan(ranks.world_size, device_type)
    if config.checkpoint.saves and not config.checkpoint.keep_latest_k:  # the room then depends on the length
        run = run.with_length_in_steps(plan.layout)
    config = run.config
    weights = WeightCounts(meta_model(config, run.shape, device_type), plan)
    raise_descriptor_limit(ranks.world_size)
    if ranks.local_size == ranks.world_size:
        use_loopback_only()
    meeting, faults = Meeting(ranks, timeout), []

    def report(topic: str, findings: Iterator[Finding]) -> None:
        for finding in _with_failure(findings):
            if finding.level == "FAULT":
                faults.append(topic.lower())
            if ranks.rank == 0:
                text = textwrap.indent(printable(finding.text), " " * (_LEVEL_WIDTH + _TOPIC_WIDTH)).lstrip()
                print(f"{finding.level:<{_LEVEL_WIDTH}}{topic:<{_TOPIC_WIDTH}}{text}", flush=True)

    devices = Devices(meeting)
    report("Devices", devices.check())
    report("Versions", check_versions(meeting))
    report("Configuration", check_configuration(meeting, config))
    report("Descriptors", check_descriptors(meeting))
    # Whatever its own configuration says, each rank must take part in every check.
    report("Dump folder", check_shared(meeting, config.job.folder, "job.dump_folder"))
    report("Checkpoint folder", check_shared(meeting, config.checkpoint_folder, "checkpoint.folder"))
    exported = int(weights.whole.parameters) if config.checkpoint.last_save_in_hf else 0
    export_bytes = exported * getattr(torch, config.checkpoint.export_dtype).itemsize
    report("Room", check_room(meeting, config, run.start, weights.checkpoint_bytes, export_bytes))
    dtype = getattr(torch, config.training.compute_dtype(devices.common.type))
    report("Speed", check_speed(meeting, devices.common, dtype))
    report("Network", check_network(meeting, devices.common))  # last: a collective that hangs blocks the GPU

    if ranks.rank == 0 and not faults:
        print("The check found no fault.", flush=True)
    meeting.leave()
    if faults:
        raise JobError(f"The check found faults in: {', '.join(faults)}. Rank 0's output has each with its fix.")


def _with_failure(findings: Iterator[Finding]) -> Iterator[Finding]:
    try:
        yield from findings
    except ProbeFailed as failure:
        yield Finding("FAULT", str(failure))
