"""`torchtitan check`: tests the machines of a job before it starts.

Every rank runs every check, all ranks reach the same findings, and rank 0 prints them. Read `run_checks` first.
`probes` runs a function on all ranks without ever hanging, and the other modules hold the checks.

To add a check, write a generator that calls `Prober.run` and yields `Finding`s, and add a line to `run_checks`.
"""

import textwrap
from collections.abc import Iterator
from typing import NamedTuple

import torch

from torchtitan.checkpoint.start import Start
from torchtitan.config.schema import Config
from torchtitan.distributed.device import available_device_type
from torchtitan.distributed.ranks import Ranks
from torchtitan.distributed.startup import raise_descriptor_limit, use_loopback_on_one_machine
from torchtitan.errors import JobError
from torchtitan.run import Run
from torchtitan.tools.check import buckets, machines, storage
from torchtitan.tools.check.probes import Finding, ProbeError, Prober
from torchtitan.tools.estimate.weights import WeightCounts, meta_model
from torchtitan.utils.log import printable
from torchtitan.utils.remote import Url, set_timeout

_LEVEL_WIDTH = 9
_TOPIC_WIDTH = 19


def run_checks(config: Config, ranks: Ranks, timeout: float) -> None:
    """Runs all checks and prints their findings. If any check fails, every rank raises a JobError at the end."""
    set_timeout(min(timeout / 2, config.comm.storage_timeout_seconds))  # so that a probe can report the cause
    # An invalid run is refused at once, unless resolving it reads from a bucket, which some nodes may not reach.
    needs = None if buckets.urls_of(config) else _predict_needs(config, ranks)

    raise_descriptor_limit(ranks.world_size)
    use_loopback_on_one_machine(ranks)
    prober = Prober(ranks, timeout)
    failed_topics = []

    def report(topic: str, check: Iterator[Finding]) -> None:
        for finding in _findings_of(check):
            if finding.level == "ERROR":
                failed_topics.append(topic.lower())
            if ranks.rank == 0:
                text = textwrap.indent(printable(finding.text), " " * (_LEVEL_WIDTH + _TOPIC_WIDTH)).lstrip()
                print(f"{finding.level:<{_LEVEL_WIDTH}}{topic:<{_TOPIC_WIDTH}}{text}", flush=True)

    # Configurations may differ between ranks, so no check that runs a probe may be conditional on the configuration.
    report("Devices", machines.check_devices(prober))
    report("Versions", machines.check_versions(prober))
    report("Configuration", machines.check_configuration(prober, config))
    report("Descriptors", machines.check_descriptors(prober))
    folder = config.checkpoint_folder
    in_bucket = isinstance(folder, Url)
    report("Dump folder", storage.check_folder(prober, config.job.folder, "job.dump_folder", shared=not in_bucket))
    report("Object storage", buckets.check_access(prober, config))
    if "object storage" not in failed_topics:
        needs = needs or _predict_needs(config, ranks)
        shared = config.checkpoint.saves or not in_bucket  # a run that only loads may have no right to write
        report("Checkpoint folder", storage.check_folder(prober, folder, "checkpoint.folder", shared=shared))
        report("Disk space", storage.check_disk_space(prober, *needs))
        report("Upload speed", buckets.check_upload_speed(prober, config, needs.checkpoint_bytes))
    report("Speed", machines.check_speed(prober, getattr(torch, config.training.compute_dtype(prober.device.type))))
    report("Network", machines.check_network(prober))  # last, because a collective that hangs blocks the GPU

    if ranks.rank == 0 and not failed_topics:
        print("The check found no errors.", flush=True)
    prober.close()
    if failed_topics:
        topics = ", ".join(failed_topics)
        raise JobError(f"The check found errors in: {topics}. Rank 0's output describes each error and its fix.")


class _Needs(NamedTuple):
    config: Config  # with the run's length in steps, if the disk space depends on it
    start: Start
    checkpoint_bytes: int
    export_bytes: int


def _predict_needs(config: Config, ranks: Ranks) -> _Needs:
    run = Run(config)
    device_type = available_device_type()
    plan = run.plan(ranks.world_size, device_type)
    if config.checkpoint.saves and not config.checkpoint.keep_latest_k:
        run = run.with_length_in_steps(plan.layout)
    weights = WeightCounts(meta_model(run.config, run.shape, device_type), plan, run.config)
    exported_parameters = int(weights.whole.parameters) if config.checkpoint.last_save_in_hf else 0
    export_bytes = exported_parameters * getattr(torch, config.checkpoint.export_dtype).itemsize
    return _Needs(run.config, run.start, weights.checkpoint_bytes, export_bytes)


def _findings_of(check: Iterator[Finding]) -> Iterator[Finding]:
    try:
        yield from check
    except ProbeError as error:
        yield Finding("ERROR", str(error))
