"""Prints the size of a checkpoint, and how far saving it raises the resident memory, in MiB. Needs Linux and glibc."""

import ctypes
import json
import re
import sys
from pathlib import Path

from torchtitan.build import build_trainer
from torchtitan.checkpoint.manifest import Manifest
from torchtitan.config.manager import load_config


def peak_mib() -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


with build_trainer(load_config(overrides=json.loads(sys.argv[1]))) as trainer:
    saver = trainer.saver
    saver.is_on = False
    trainer.run()
    saver.is_on = True
    ctypes.CDLL(None).malloc_trim(0)  # otherwise the save could hide in memory that the step has freed
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_mib()
    saver.save(1)
    saver.wait()
    peak = peak_mib() - before
    size = sum(size for size, _ in Manifest.read(saver.last_saved).files.values())
print(json.dumps({"checkpoint": size / 2**20, "peak": peak}))
