"""What exists for GPUs, as far as a CPU can check it. test_gpu_kernels.py has the rest."""

import json
import mmap
import os
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.support import gpu_paths
from tests.support.scenarios import assert_same_training, full, full_rows, run_scenario
from torchtitan.config.manager import load_config
from torchtitan.distributed.startup import enable_flight_recorder, flight_recorder_environment
from torchtitan.metrics.reporter import known_peak_flops
from torchtitan.models.layers import Linear

ON_GPU = torch.cuda.is_available()
SHORT = {"training.steps": 3}
FLOAT8 = {"model.converters": ["quantize.linear.float8"], "model.ffn_hidden_dim": 64, "training.steps": 4}
EMULATED = FLOAT8 | {"quantize.linear.float8.emulate": True}


@pytest.mark.parametrize(
    "scenario",
    [
        "flex cp=2 compile ac-op default-collectives early",
        *full("flex masked cp=2 alltoall ac-op", "flex masked pp=2 ZBVZeroBubble"),
        *full("flex masked tp=2 compile ac", "flex masked ac bf16 early"),
        *full("flex masked cp=2 alltoall compile ac-op", "flex masked pp=2 InterleavedZeroBubble cp=2"),
    ],
)
def test_flex_attention_trains_as_the_reference_does(jobs, scenario):
    job = run_scenario(jobs, scenario, SHORT)
    assert_same_training(jobs, job)
    assert "ZBV" not in scenario or "does not split backward" not in job.output


@pytest.mark.parametrize("scenario", full("ddp=2 fsdp=2 default-collectives early", "fsdp=6"))
def test_fsdps_own_collectives_train_as_the_reference_does(jobs, scenario):
    assert_same_training(jobs, run_scenario(jobs, scenario, SHORT, prepare=gpu_paths.forbid_direct_exchange))


@pytest.mark.skipif(ON_GPU, reason="stands in for GPUs")
@pytest.mark.parametrize("scenario", ["tp=2 flex masked", *full("fsdp=2 tp=2 ac bf16")])
def test_async_tensor_parallelism_fuses_six_of_a_blocks_eight_collectives(jobs, scenario):
    """The two that stay sum the gradients of several matmuls, in backward."""
    job = run_scenario(jobs, f"{scenario} inductor async-tp", SHORT | {"compile.components": ["model"]})
    graphs = re.findall(r"(\d+) collectives fused, (\d+) plain", job.output)
    # A compiled checkpoint repeats forward's collectives in the backward graph, but for the last, which is unused.
    recomputed = 3 if "ac" in scenario.split() else 0
    assert graphs == [("4", "0"), (str(2 + recomputed), "2")] * len(job.ranks)  # forward, backward
    assert "deprecated" not in job.output
    assert_same_training(jobs, job)


@pytest.mark.parametrize(
    ("scenario", "recipe"),
    [
        ("fsdp=2 early bf16", "rowwise"),
        *full_rows(("single", "tensorwise"), ("bf16", "tensorwise"), ("tp=2", "tensorwise")),
    ],
)
def test_float8_rounds_but_trains_similarly(jobs, scenario, recipe):
    job = run_scenario(jobs, scenario, EMULATED | {"quantize.linear.float8.recipe_name": recipe})
    assert_rounded_to_float8(jobs, job)


def assert_rounded_to_float8(jobs, job):
    oracle = jobs.baseline({name: value for name, value in job.values.items() if name != "model.converters"})[1]
    name = "layers.2.feed_forward.w1.weight"
    error = (job.whole("gradients")[name] - oracle.gradients[name]).norm() / oracle.gradients[name].norm()
    assert 0.02 < error < 0.2  # two or three bits of mantissa
    assert job.column("loss") == pytest.approx(oracle.losses, rel=0, abs=2.4e-2)
    assert "float8: 35 linear layers" in job.output


def test_float8_leaves_filtered_layers_alone_and_says_how_weights_are_gathered(jobs):
    section = "quantize.linear.float8"
    settings = {f"{section}.filter_fqns": ["attention", "layers.0"], f"{section}.enable_fsdp_float8_all_gather": True}
    output = jobs.run(EMULATED | settings | {"training.steps": 1, "model.print_after_conversion": True}).output
    assert "float8: 12 linear layers" in output and "(w1): Float8Linear" in output and "(wq): Linear" in output
    assert "cast after the gather" in output


@pytest.mark.skipif(ON_GPU, reason="is about machines without a GPU")
@pytest.mark.full
def test_without_a_gpu_each_feature_says_so(jobs):
    assert "--quantize.linear.float8.emulate" in jobs.run(FLOAT8, status=2).output
    settings = {"profiling.enable_memory_snapshot": True, "parallelism.enable_async_tensor_parallel": True}
    output = run_scenario(jobs, "tp=2 compile", settings | {"training.steps": 1}).output
    assert "without a GPU: profiling.enable_memory_snapshot" in output
    assert "needs GPUs, so ordinary tensor parallelism is used" in output
    assert 'needs compile.backend = "inductor"' in output


@pytest.mark.full
def test_traces_are_written_for_each_rank_at_the_interval(jobs):
    job = run_scenario(
        jobs, "fsdp=2", {"profiling.enable_profiling": True, "profiling.profile_freq": 4, "training.steps": 9}
    )
    traces = sorted(job.dump.glob("profile_traces/*/*"))
    names = [f"iteration_{step}/rank{rank}_trace.json" for step in (4, 8) for rank in (0, 1)]
    assert [f"{path.parent.name}/{path.name}" for path in traces] == names
    assert "aten::mm" in {event["name"] for event in json.loads(traces[0].read_text())["traceEvents"]}


def test_a_trace_holds_the_active_steps_in_the_chosen_folder(jobs):
    options = {"enable_profiling": True, "profile_freq": 3, "profiler_active": 2, "profiler_warmup": 1}
    settings = {f"profiling.{name}": value for name, value in (options | {"save_traces_folder": "t"}).items()}
    (trace,) = jobs.run(settings | {"training.steps": 3}).dump.glob("t/iteration_3/*")
    names = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
    assert {name for name in names if name.startswith("ProfilerStep")} == {"ProfilerStep#1", "ProfilerStep#2"}


def test_the_flight_recorder_is_set_from_the_comm_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    flags = "--comm.trace_buf_size 7 --comm.save_traces_folder hangs --comm.save_traces_file_prefix r"
    enable_flight_recorder(load_config(flags.split()).comm, tmp_path)
    assert (tmp_path / "hangs").is_dir() and os.environ == {
        "TORCH_FR_BUFFER_SIZE": "7",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
        "TORCH_FR_DUMP_TEMP_FILE": f"{tmp_path}/hangs/r",
    }


def ask_for_a_petabyte():
    Linear.forward = lambda self, x: x.new_empty(2**48)


@pytest.mark.parametrize("scenario", ["single", "pp=2"])
def test_out_of_memory_says_what_to_change(jobs, scenario):
    output = run_scenario(jobs, scenario, prepare=ask_for_a_petabyte, status=1).output
    assert "Out of memory" in output and "--activation_checkpoint.mode full" in output


def test_cards_are_known_by_name():
    cards = {"NVIDIA H100 80GB HBM3": 989, "NVIDIA H100 PCIe": 756, "NVIDIA H200": 989, "NVIDIA H20": 148}
    assert {card: known_peak_flops(card) / 1e12 for card in cards} == cards and known_peak_flops("GeForce") is None


def test_the_private_names_behind_gpu_features_exist():
    assert callable(torch.cuda.memory._record_memory_history) and callable(torch.cuda.memory._dump_snapshot)


@pytest.mark.parametrize("name", flight_recorder_environment(1, Path()))
def test_torch_knows_each_of_the_flight_recorders_variables(name):
    """A build without CUDA has NCCL's names only in its headers, and the others may be only in its library."""
    root = Path(torch.__path__[0])
    homes = (root, Path(sys.prefix))  # conda keeps the headers outside the package
    paths = [path for home in homes for path in home.glob("include/torch/csrc/distributed/c10d/*.hpp")]
    headers = "".join(path.read_text() for path in paths)
    (library,) = root.glob("lib/libtorch_cpu.*")
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        assert f'"{name}"' in headers or content.find(f"\0{name}\0".encode()) >= 0
