"""The memory that a save to a bucket takes, beyond that of a save to a local folder, for two sizes of model.

The S3 server is moto, in a process of its own on loopback.
"""

import argparse
import json
import sys

from benchmarks.harness import ROOT, WORKERS, job_settings, judge, run_python

BUFFER_MIB = 192
MODEL = {"model.dim": 1024, "model.n_heads": 8, "model.n_kv_heads": 8, "model.ffn_hidden_dim": 2816}
JOB = MODEL | {"model.vocab_size": 512, "training.seq_len": 8, "training.local_batch_size": 1, "training.steps": 1}


def measure(layers: int, mode: str, folder: str) -> dict[str, float]:
    values = {"model.n_layers": layers, "checkpoint.async_mode": mode, "checkpoint.folder": folder}
    with job_settings(JOB | values | {"checkpoint.enable": True}) as settings:
        return json.loads(run_python(WORKERS / "save_memory.py", json.dumps(settings)).splitlines()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 8])
    options = parser.parse_args()
    sys.path.append(str(ROOT))
    from tests.support import s3

    s3.isolate_environment()
    met = []
    with s3.moto_server() as endpoint, s3.using(endpoint):
        bucket = s3.make_bucket(endpoint, "benchmark")
        for layers in options.layers:
            for mode in ("disabled", "async"):
                local = measure(layers, mode, "checkpoint")
                remote = measure(layers, mode, f"{bucket}/{layers}-{mode}")
                case = f"{local['checkpoint']:,.0f} MiB, async_mode {mode}"
                print(f"{case}: the peak rises by {local['peak']:,.0f} MiB locally, {remote['peak']:,.0f} in a bucket")
                met.append(judge("  the difference, MiB", [remote["peak"] - local["peak"]], at_most=BUFFER_MIB))
    return 0 if all(met) else 1
