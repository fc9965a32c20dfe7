"""Tests and measures this machine's GPU, and prints each result as it comes. Exits with 1 if a part fails.

Each part is a process of its own with a time limit, so one that fails or hangs does not hide the others.
Other arguments go to pytest.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
QUICK_SECONDS, GRACE_SECONDS = 465, 5  # with starting and stopping, under 8 minutes
RESULT = "result: "  # of a part's output, the report shows the lines that start with this
OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
DESCRIBE_MACHINE = f"""
import sys, torch
if not torch.cuda.is_available():
    sys.exit("torch sees no GPU here. For a CPU, run scripts/test.sh and scripts/benchmark.py.")
card = torch.cuda.get_device_properties(0)
print(f"{RESULT}{{torch.cuda.device_count()}} × {{card.name}}, {{card.total_memory / 2**30:.0f}} GiB")
print(f"{RESULT}torch {{torch.__version__}}, CUDA {{torch.version.cuda}}, cuDNN {{torch.backends.cudnn.version()}}")
"""


class Part(NamedTuple):
    title: str
    arguments: list[str]  # of Python
    share: float = 1  # of the quick report's time
    package: str = "torch"  # without which it is skipped
    shows_all: bool = False


def wait_or_interrupt(process: subprocess.Popen[str], seconds: float | None) -> str:
    """Why the process failed, or nothing."""
    try:
        return f"exit status {status}" if (status := process.wait(seconds)) else ""
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then prints the failures so far, and a trainer its place
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return "out of time"


def parts(options: argparse.Namespace, pytest_arguments: list[str]) -> Iterator[Part]:
    def measure(model: str) -> list[str]:
        return [str(ROOT / "scripts/benchmark.py"), "gpu-speed", model, *(["--toy"] if options.toy else [])]

    pytest = ["-m", "pytest", "--tb=line", "--no-header", "-p", "no:cacheprovider"]
    # The project's options need pytest's plug-ins, which may not be installed.
    kernels = [*pytest, "-v", "-o", "addopts=--import-mode=importlib", "tests/integration/test_gpu_kernels.py"]
    kernels += pytest_arguments if options.quick else []
    yield Part("Tests that need a GPU", kernels, 1, "pytest", shows_all=True)
    yield Part("Llama 1B", measure("1b"), 0.8)
    yield Part("Llama 1B in transformers, eager", measure("1b_peer"), 0.5, "transformers")
    yield Part("Llama 8B on one GPU, stepping in backward", measure("8b"), 2)
    yield Part("Qwen3-30B-A3B, a few layers", measure("sparse"), 1)
    if not options.quick:
        yield Part("The test suite", [*pytest, "--quiet", *pytest_arguments], shows_all=True)
        yield Part("The benchmark", [str(ROOT / "scripts/benchmark.py")], shows_all=True)


def run(part: Part, seconds: float | None, environment: dict[str, str]) -> bool:
    """Prints the part's results, and its last lines if it fails."""
    print(f"\n{part.title}", flush=True)
    if not importlib.util.find_spec(part.package):
        print(f"  skipped: {part.package} is not installed", flush=True)
        return True
    started, hidden = time.monotonic(), deque[str](maxlen=12)
    process = subprocess.Popen(
        [sys.executable, "-u", *part.arguments],
        cwd=ROOT,
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # so that its ranks and compile workers can be ended with it
    )

    def relay() -> None:
        for line in filter(None, map(str.rstrip, process.stdout)):
            if part.shows_all or line.startswith(RESULT):
                print(f"  {line.removeprefix(RESULT)}", flush=True)
            else:
                hidden.append(line)

    (relaying := threading.Thread(target=relay, daemon=True)).start()
    try:
        failure = wait_or_interrupt(process, seconds)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    relaying.join(2)
    if failure:
        print("".join(f"  | {line}\n" for line in hidden), end="")
    print(f"  {f'FAILED: {failure},' if failure else 'done'} after {time.monotonic() - started:.0f} s", flush=True)
    return not failure


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--quick", action="store_true", help="under 8 minutes, offline, with the installed packages")
    parser.add_argument("--toy", action="store_true", help="tiny models, to try the report itself")
    options, pytest_arguments = parser.parse_known_args()
    deadline, environment = time.monotonic() + QUICK_SECONDS, OFFLINE if options.quick else {}

    with suppress(OSError):
        subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, stderr=subprocess.DEVNULL)
    with suppress(OSError):
        subprocess.run(["nvidia-smi", "--query-gpu=driver_version,power.limit", "--format=csv"])
    if not run(Part("This machine", ["-c", DESCRIBE_MACHINE]), 60, environment):
        return 2
    waiting, failed = deque(parts(options, pytest_arguments)), []
    while waiting:
        # Time that a part leaves unused goes to those after it.
        seconds = (deadline - time.monotonic()) * waiting[0].share / sum(part.share for part in waiting)
        part = waiting.popleft()
        if not run(part, seconds if options.quick else None, environment):
            failed.append(part.title)
    print(f"\nFailed: {'; '.join(failed)}" if failed else "\nNo part failed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
