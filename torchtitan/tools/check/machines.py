"""Each rank's device, versions, configuration and limits."""

import platform
import zlib
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import torch

from torchtitan.config.render import to_toml
from torchtitan.config.schema import Config
from torchtitan.distributed.device import claim_device, device_name
from torchtitan.distributed.machine import descriptor_problem, descriptors_needed, raise_descriptor_limit
from torchtitan.tools.check.findings import Finding, ranks_by_value
from torchtitan.tools.check.meeting import Meeting

_PACKAGES = ("torchtitan-toml", "torchdata", "numpy")


class Devices:
    def __init__(self, meeting: Meeting) -> None:
        self.meeting = meeting
        self.common = torch.device("cpu")  # this rank's GPU, once all ranks are known to have one

    def check(self) -> Iterator[Finding]:
        meeting = self.meeting

        def claim() -> tuple[str, str]:
            device = claim_device(meeting.ranks)
            torch.ones(1, device=device).item()
            return str(device), device_name(device)

        answers = meeting.ask(claim, "Check the driver there with nvidia-smi, or leave that machine out.")
        names = {rank: name for rank, (_, name) in enumerate(answers)}
        listed = _listed(meeting, names)
        if len({torch.device(device).type for device, _ in answers}) > 1:
            fix = "Check their driver with nvidia-smi, and CUDA_VISIBLE_DEVICES."
            yield Finding("FAULT", f"{listed}\nSome ranks have no GPU, and would hang the others. {fix}")
            return
        self.common = torch.device(answers[meeting.ranks.rank][0])
        if len(set(names.values())) > 1:
            yield Finding("warning", f"{listed}\nThe slowest kind sets the pace. Ask for machines of one kind.")
        else:
            yield Finding("ok", listed)


def check_versions(meeting: Meeting) -> Iterator[Finding]:
    versions = dict(enumerate(meeting.ask(_versions, "Install the environment there again.")))
    if len(set(versions.values())) > 1:
        yield Finding("FAULT", f"{_listed(meeting, versions)}\nThey differ. Use one environment on all machines.")
    else:
        yield Finding("ok", versions[0])


def _versions() -> str:
    found: dict[str, Any] = {"Python": ".".join(platform.python_version_tuple()[:2]), "torch": torch.__version__}
    # From a checkout that is not installed, torchtitan has no version.
    found |= {name: package.version for name in _PACKAGES for package in [*metadata.distributions(name=name)][:1]}
    if torch.cuda.is_available():
        nccl: Any = torch.cuda.nccl
        found |= {"CUDA": torch.version.cuda, "NCCL": ".".join(map(str, nccl.version()))}
    return ", ".join(f"{name} {version}" for name, version in found.items())


def check_configuration(meeting: Meeting, config: Config) -> Iterator[Finding]:
    checksum = f"checksum {zlib.crc32(to_toml(config).encode()):08x}"
    checksums = dict(enumerate(meeting.ask(lambda: checksum, "")))
    if len(set(checksums.values())) > 1:
        fix = "Compare what `torchtitan config` prints on each, and give all the same file and flags."
        yield Finding("FAULT", f"{_listed(meeting, checksums)}\nThe ranks' configurations differ. {fix}")
    else:
        yield Finding("ok", "The same on all ranks.")


def check_descriptors(meeting: Meeting) -> Iterator[Finding]:
    size = meeting.ranks.world_size
    answers = meeting.ask(lambda: (raise_descriptor_limit(size), descriptor_problem(size)), "Raise `ulimit -n`.")
    if problems := dict.fromkeys(problem for _, problem in answers if problem):
        yield Finding("FAULT", "\n".join(problems))
    else:
        lowest = min(limit for limit, _ in answers)
        yield Finding("ok", f"A rank may open {lowest:,} files, and can need {descriptors_needed(size):,}.")


def _listed(meeting: Meeting, values: dict[int, str]) -> str:
    return "\n".join(f"{meeting.name(ranks)}: {value}" for value, ranks in ranks_by_value(values).items())
