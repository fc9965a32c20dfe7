"""Runs small jobs on real ranks. They are forked from a server that has imported torch, so they start at once."""

import json
import math
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.support import mock_cuda, probe, reference

ROOT = Path(__file__).parents[2]
END_TOKEN = 257

# Sizes that no degree divides evenly, and a limit that some steps exceed and others do not.
SMALL = {
    "model.dim": 64,
    "model.n_layers": 5,
    "model.n_heads": 4,
    "model.n_kv_heads": 2,
    "model.ffn_hidden_dim": 67,
    "model.vocab_size": 259,
    "training.steps": 20,
    "training.seq_len": 24,
    "training.global_batch_size": 24,
    "training.local_batch_size": 24,
    "training.max_norm": 0.78,
    "training.mixed_precision_param": "float32",
    "training.loss_chunk_tokens": 50,
    "optimizer.lr": 2e-3,
    "lr_scheduler.warmup_steps": 3,
    "metrics.log_freq": 1,
    "debug.deterministic": True,
}
# The keys that change what is computed, and not only how.
_SEMANTIC = ("model.", "optimizer.name", "optimizer.lr", "optimizer.param_groups", "lr_scheduler.", "debug.seed")
_SEMANTIC += ("optimizer.beta", "optimizer.eps", "optimizer.weight_decay", "experimental.")
_SEMANTIC += tuple(
    f"training.{key}" for key in ("steps", "seq", "global", "max_norm", "norm", "mask", "dataset", "sou")
)

_CONTEXT = multiprocessing.get_context("forkserver")
_SERVERS = {on_mock: multiprocessing.forkserver.ForkServer() for on_mock in (False, True)}
_SERVERS[False].set_forkserver_preload(["tests.support.warm"])
_SERVERS[True].set_forkserver_preload([mock_cuda.HOOK_MODULE, "tests.support.warm"])
# Variables that take effect in a process that is running already.
_READ_LATE = {"NGPU", "RANK", "CUDA_VISIBLE_DEVICES"}
max_ranks = math.inf  # a test that starts more is skipped


def _fork(target, *arguments, on_mock=False):
    server = _SERVERS[on_mock]
    # The first call starts the server, which finds its modules from the working folder.
    before = Path.cwd()
    os.chdir(ROOT)
    try:
        server.ensure_running()
    finally:
        os.chdir(before)
    process = _CONTEXT.Process(target=target, args=arguments)
    with patch.object(multiprocessing.forkserver, "connect_to_new_process", server.connect_to_new_process):
        process.start()
    return process


def _skip_if_too_many(ranks):
    if ranks > max_ranks:
        pytest.skip("starts several ranks")


def require_mock():
    try:
        mock_cuda.library()
    except mock_cuda.Unavailable as reason:
        pytest.skip(str(reason))


def call_on_mock(function, *arguments):
    """The result of a picklable function, in a process of its own that has the mock CUDA device."""
    require_mock()
    with tempfile.TemporaryDirectory() as folder:
        process = _fork(probe.run_function, dict(os.environ), function, arguments, Path(folder), on_mock=True)
        process.join()
        assert process.exitcode == 0, Path(folder, "output").read_text()[-6000:]
        return pickle.loads(Path(folder, "result").read_bytes())


def as_flags(values):
    def word(value):
        if isinstance(value, list) and value and isinstance(value[0], dict):
            tables = (", ".join(f"{key} = {json.dumps(item)}" for key, item in table.items()) for table in value)
            return "[" + ", ".join(f"{{{table}}}" for table in tables) + "]"
        return ",".join(value) if isinstance(value, list) else str(value)

    flags = []
    for name, value in values.items():
        is_nested = isinstance(value, list) and value and isinstance(value[0], list)
        flags += [f"--{name}", *map(word, value if is_nested else [value])]
    return flags


def command(*arguments, environment=None, timeout=300, cwd=ROOT, fresh=False, on_mock=False):
    """Run `torchtitan` as a user would. It is forked, unless `fresh` or the environment calls for a new Python."""
    line = [sys.executable, "-m", "torchtitan", *map(str, arguments)]
    paths = mock_cuda.environment() if on_mock or mock_cuda.is_installed() else {"PYTHONPATH": str(ROOT)}
    variables = {**os.environ, **paths, **(environment or {})}
    if arguments[:1] in (("launch",), ("eval",), ("check",)) and variables.get("NGPU", "").isdecimal():
        _skip_if_too_many(int(variables["NGPU"]))
    if fresh or set(environment or ()) - _READ_LATE:
        return subprocess.run(line, env=variables, cwd=cwd, capture_output=True, text=True, timeout=timeout)
    with tempfile.TemporaryDirectory() as folder:
        process = _fork(probe.run_command, variables, line[3:], Path(folder), cwd, on_mock=on_mock)
        try:
            process.join(timeout)
            if process.exitcode is None:
                raise subprocess.TimeoutExpired(line, timeout)
        finally:
            process.kill()
            process.join()
        streams = [Path(folder, name).read_text() for name in ("stdout", "stderr")]
    return subprocess.CompletedProcess(line, process.exitcode, *streams)


def read_metrics(folder, key="loss"):
    lines = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if key in line]


def assemble(pieces):
    """Whole tensors from all ranks' pieces. Wherever two ranks hold the same element, the bits must agree."""
    whole, known = {}, {}
    for name, shape, indices, values in pieces:
        tensor = whole.setdefault(name, torch.zeros(shape, dtype=values.dtype))
        mask = known.setdefault(name, torch.zeros(shape, dtype=torch.bool))
        place = torch.meshgrid(*indices, indexing="ij") if indices else ()
        same = (tensor[place] == values) | (tensor[place].isnan() & values.isnan())
        assert same[mask[place]].all(), f"replicas of {name} differ"
        tensor[place], mask[place] = values, True
    assert all(mask.all() for mask in known.values())
    return whole


@dataclass
class Job:
    folder: Path  # of the observations
    values: dict
    processes: list

    def wait(self, timeout=600):
        deadline = time.monotonic() + timeout
        try:
            while running := [process.sentinel for process in self.processes if process.exitcode is None]:
                if any(process.exitcode for process in self.processes):
                    deadline = min(deadline, time.monotonic() + 10)
                assert multiprocessing.connection.wait(running, deadline - time.monotonic()), f"hang:\n{self.output}"
        finally:
            self.kill()
        return self

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    @property
    def statuses(self):
        return [process.exitcode for process in self.processes]

    @property
    def output(self):
        paths = [*sorted(self.folder.glob("output-*")), *sorted(self.folder.glob("error-*"))]
        return "".join(path.read_text() for path in paths)

    @property
    def dump(self):
        return Path(self.values["job.dump_folder"])

    @cached_property
    def ranks(self):
        return [pickle.loads((self.folder / f"seen-{rank}.pickle").read_bytes()) for rank in range(len(self.processes))]

    def whole(self, key):
        """initial, gradients (of the first step), weights, or a key of the optimizer's state."""
        assert any(key in rank for rank in self.ranks), f"no rank has {key}"
        return assemble(piece for rank in self.ranks for piece in rank.get(key, ()))

    @property
    def batches(self):
        by_rows = {}
        for rank in self.ranks:
            torch.testing.assert_close(by_rows.setdefault(rank["data_rank"], rank["batches"]), rank["batches"])
        steps = zip(*(by_rows[index] for index in sorted(by_rows)), strict=True)
        return [tuple(map(torch.cat, zip(*step, strict=True))) for step in steps]

    def column(self, name):
        """A field of each step's record, which must be the same on all ranks."""
        columns = [[getattr(record, name) for record in rank["records"]] for rank in self.ranks]
        assert all(repr(column) == repr(columns[0]) for column in columns), f"ranks disagree on {name}"
        return columns[0]


class Jobs:
    def __init__(self, tmp_path_factory, environment=None, *, on_mock=False):
        self.environment, self.on_mock = environment or {}, on_mock
        self.new_folder = tmp_path_factory.mktemp
        self.tokens = self.new_folder("data") / "tokens.npy"
        generator = np.random.default_rng(0)
        words = [generator.integers(0, 259, generator.integers(2, 6)) for _ in range(60)] + [[END_TOKEN, 256]] * 15
        np.save(self.tokens, np.concatenate([words[i] for i in generator.integers(0, 75, 9000)]).astype(np.uint16))
        self._baselines = {}

    def command(self, *arguments):
        """A command on the same device as these jobs."""
        return command(*arguments, environment=self.environment, on_mock=self.on_mock)

    def values(self, changes=None):
        """The small job's settings under these changes; None removes a key."""
        base = {**SMALL, "training.dataset_path": self.tokens, "job.dump_folder": self.new_folder("dump")}
        return {name: value for name, value in {**base, **(changes or {})}.items() if value is not None}

    def start(self, changes=None, ranks=1, spikes=(), prepare=None, legs=({},)):
        """`prepare` is a picklable function that each rank calls first. The ranks start once for each leg's changes."""
        _skip_if_too_many(ranks)
        folder, values, processes = self.new_folder("job"), self.values(changes), []
        flags = [as_flags(values | leg) for leg in legs]
        for rank in range(ranks):
            environment = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            environment = {**os.environ, **self.environment, **environment, "TORCHTITAN_LAUNCH_FOLDER": folder}
            environment = {name: str(value) for name, value in environment.items()}
            processes.append(_fork(probe.run_rank, environment, flags, folder, spikes, prepare, on_mock=self.on_mock))
        return Job(folder, values, processes)

    def run(self, changes=None, ranks=1, spikes=(), prepare=None, status=0, legs=({},)):
        job = self.start(changes, ranks, spikes, prepare, legs).wait()
        assert set(job.statuses) == {status}, job.output
        return job

    def baseline(self, values, spikes=()):
        """The same training on one process, and in the reference loop from that one's weights and tokens."""
        semantic = {name: value for name, value in values.items() if name.startswith(_SEMANTIC)}
        semantic["training.local_batch_size"] = semantic["training.global_batch_size"]
        key = repr((sorted(semantic.items()), spikes))
        if key not in self._baselines:
            single = self.run(semantic, spikes=spikes)
            end_token = END_TOKEN if values.get("training.mask_documents") else None
            oracle = reference.train(single.whole("initial"), single.batches, values, spikes, end_token)
            self._baselines[key] = single, oracle
        return self._baselines[key]
