"""A mock CUDA device for PyTorch's CPU build, on which the product takes its real CUDA branches with real values.

device.cpp   host memory and CPU kernels behind CUDA's dispatch key, and gloo behind its collectives
hook.py      installs it when torch is imported
device.py    `torch.cuda` for one H100, and the kernels that only CUDA has
streams.py   streams and events, which record who waits for whom
sm90.py      Inductor and Triton, down to binaries for an H100
counting.py  counts FLOPs, bytes, launches, collectives and host syncs
fake_step.py runs a step at full width on fake tensors, to be counted

docs/clusters.md says what it can and cannot show. This file imports no torch, since the device must be installed first.
"""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from filelock import FileLock

FOLDER = Path(__file__).parent
ROOT = FOLDER.parents[2]
HOOK_MODULE = f"{__name__}.hook"


class Unavailable(Exception):
    """The mock cannot be built here. The message says why."""


def is_installed():
    """Whether this process has the mock device."""
    return HOOK_MODULE in sys.modules


@cache
def library():
    """The compiled device.cpp. It is built once for each version of that file and of torch."""
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    homes = (torch_folder, Path(sys.prefix))  # conda keeps the headers outside the package
    if sys.platform != "linux":
        raise Unavailable("the mock CUDA device needs Linux")
    if any(any(home.glob("lib/libtorch_cuda*")) or any(home.glob("lib/libtorch_hip*")) for home in homes):
        raise Unavailable("the mock CUDA device needs the CPU build of torch")
    if not shutil.which("g++"):
        raise Unavailable("the mock CUDA device needs g++")

    source = FOLDER / "device.cpp"
    identity = source.read_bytes() + f"{torch_folder} {importlib.metadata.version('torch')}".encode()
    path = ROOT / "build" / f"mock_cuda-{hashlib.sha256(identity).hexdigest()[:16]}.so"
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            draft = path.with_suffix(".draft")
            command = ["g++", "-std=c++20", "-shared", "-fPIC", source, "-o", draft]
            command += [f"-I{home}/include" for home in homes]
            command += [f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
            build = subprocess.run(command, capture_output=True, text=True)
            if build.returncode:
                raise Unavailable(f"g++ cannot build the mock CUDA device for this torch:\n{build.stderr[-1000:]}")
            draft.rename(path)
    return path


def environment():
    """The variables that give every new Python process the mock device."""
    library()
    paths = [FOLDER / "startup", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(map(str, paths))}
