"""The peak memory of `export --average_with`, for few checkpoints and for many."""

import argparse
import os
import sys
from pathlib import Path

from benchmarks.harness import job_settings, judge, run_python, start_python

MODEL = {"model.dim": 512, "model.n_layers": 8, "model.n_heads": 8, "model.n_kv_heads": 8, "model.vocab_size": 512}
JOB = MODEL | {"training.seq_len": 8, "training.local_batch_size": 1, "job.sample_tokens": 0}
SAVING = {"checkpoint.enable": True, "checkpoint.interval": 1, "checkpoint.keep_latest_k": 0}


def peak_mib(dump: Path, count: int) -> float:
    first, *others = (dump / f"checkpoint/step-{step}" for step in range(1, count + 1))
    averaging = ["--average_with", *others] if others else []
    with start_python("-m", "torchtitan", "export", first, dump / f"mean-{count}", *averaging) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The export of {count} checkpoints failed.")
    return usage.ru_maxrss / 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=int, default=8)
    many = parser.parse_args().checkpoints
    with job_settings(JOB | SAVING | {"training.steps": many}) as settings:
        run_python("-m", "torchtitan", "train", *(f"--{key}={value}" for key, value in settings.items()))
        peaks = {count: peak_mib(Path(settings["job.dump_folder"]), count) for count in (1, 2, many)}
    for count, peak in peaks.items():
        print(f"the mean of {count}: a peak of {peak:,.0f} MiB")
    return 0 if judge(f"{many} checkpoints relative to 2", [peaks[many] / peaks[2]], at_most=1.05) else 1
