"""Start-up on machines that differ from this one. The differences are simulated."""

import os
import resource
import socket
from types import SimpleNamespace

import pytest
import torch

from torchtitan import build, train
from torchtitan.cli import launch
from torchtitan.config.layout import resolve_layout
from torchtitan.config.manager import load_config
from torchtitan.config.schema import CommConfig
from torchtitan.distributed import startup
from torchtitan.distributed.device import select_device
from torchtitan.distributed.ranks import LAUNCH_FOLDER, Ranks, format_ranks
from torchtitan.distributed.startup import RankInfo, cluster_problems, configure_shared_gpus, enable_flight_recorder
from torchtitan.errors import JobError, UserError
from torchtitan.metrics.reporter import known_peak_flops
from torchtitan.plan import gpu_problems
from torchtitan.run import Run

TWO_RANKS = {"training.local_batch_size": 12, "training.steps": 1}


def leave_few_descriptors():
    spare = len(os.listdir("/dev/fd")) + 6  # noqa: PTH208
    resource.setrlimit(resource.RLIMIT_NOFILE, (spare, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def test_a_job_raises_the_soft_limit_on_descriptors(jobs):
    assert len(jobs.run(TWO_RANKS, ranks=2, prepare=leave_few_descriptors).column("loss")) == 1


def test_a_hard_limit_that_is_too_low_is_named(monkeypatch):
    asked = []
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (256, 1024))
    monkeypatch.setattr(resource, "setrlimit", lambda kind, limits: asked.append(limits))
    assert startup.descriptor_problem(64) is None and asked == [(1024, 1024)]
    assert "may open 1,024 files" in startup.descriptor_problem(512)


def as_two_misconfigured_machines():
    """Both host names resolve to loopback, and the second machine's driver is broken."""
    rank = os.environ["RANK"]
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    socket.gethostname = lambda: f"127.0.1.{rank}"
    startup.gpu_uuid = lambda device: "GPU-a" if rank == "0" else None


def test_all_ranks_refuse_machines_that_would_hang_the_job(jobs):
    output = jobs.run(TWO_RANKS, ranks=2, prepare=as_two_misconfigured_machines, status=2).output
    assert output.count("1 of 2 ranks find no GPU, on 127.0.1.1.") == output.count("Set GLOO_SOCKET_IFNAME") == 2


def test_loopback_is_fine_on_one_machine_or_with_a_named_interface(monkeypatch):
    assert not list(cluster_problems([RankInfo("a", "1", None, "loopback")] * 2))
    assert list(cluster_problems([RankInfo("a", "1", None, "loopback"), RankInfo("a", "2", None, None)]))
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert startup.loopback_problem() is None


@pytest.mark.parametrize(("gpus", "is_shared"), [(["a", "b"], False), (["a", "b", "a"], True), ([None, None], False)])
def test_gpus_are_shared_only_if_two_ranks_have_the_same_uuid(monkeypatch, gpus, is_shared):
    monkeypatch.setattr(os, "environ", {})
    configure_shared_gpus([RankInfo("host", "", gpu, None) for gpu in gpus], rank=0)
    assert ("NCCL_HOSTID" in os.environ) == is_shared


def test_start_up_names_the_ranks_that_never_arrive(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {LAUNCH_FOLDER: str(tmp_path)})
    monkeypatch.setattr(startup, "_job_store", None)
    ranks = Ranks(rank=0, world_size=3, local_rank=0, local_size=3)
    with (
        pytest.raises(JobError, match=r"Ranks 1-2 did not answer within comm\.init_timeout_seconds = 1,"),
        startup.process_group(ranks, CommConfig(init_timeout_seconds=1), tmp_path),
    ):
        pass


def test_ranks_are_formatted_as_ranges():
    assert (format_ranks([3]), format_ranks([9, 0, 1, 2, 4, 8])) == ("rank 3", "ranks 0-2, 4, 8-9")


def test_a_rank_that_sees_only_its_own_gpu_keeps_the_fast_links(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    for name, answer in {"is_available": True, "device_count": 1, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *arguments, answer=answer: answer)
    assert select_device(Ranks(rank=5, world_size=8, local_rank=0, local_size=8)).index == 0 and not os.environ


@pytest.mark.parametrize(("given", "entries", "used"), [("1", 9, "3"), ("1", 0, "1"), ("2", 9, "2")])
def test_torchruns_error_handling_gives_way_to_the_flight_recorder(tmp_path, monkeypatch, given, entries, used):
    monkeypatch.setattr(os, "environ", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": given})
    enable_flight_recorder(load_config([f"--comm.trace_buf_size={entries}"]).comm, tmp_path)
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == used


@pytest.mark.parametrize("own", [{}, {"PYTORCH_ALLOC_CONF": "x"}, {"PYTORCH_CUDA_ALLOC_CONF": "x"}])
def test_the_users_allocator_settings_are_kept(monkeypatch, own):
    monkeypatch.setattr(os, "environ", dict(own))
    train.configure_allocator()
    assert os.environ == (own or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


@pytest.mark.parametrize(
    ("asked", "has_bfloat16", "used"),
    [("auto", True, "bfloat16"), ("auto", False, "float32"), ("bfloat16", False, "bfloat16")],
)
def test_auto_does_not_pick_an_emulated_type(monkeypatch, logged, asked, has_bfloat16, used):
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16 or including_emulation
    )
    world = SimpleNamespace(device=torch.device("cuda"), host=SimpleNamespace(gather=lambda own: [own]))
    config = build._with_native_compute_type(load_config([f"--training.mixed_precision_param={asked}"]), world)
    assert config.training.compute_dtype("cuda") == used and ("emulates" in logged()) == (used == "float32")


@pytest.mark.parametrize(("compiles", "ranks", "seconds"), [(True, 4, 1200), (False, 4, 300), (True, 1, 300)])
def test_each_rank_of_a_pipeline_gets_its_time_to_compile(compiles, ranks, seconds):
    config = load_config([f"--compile.enable={compiles}", f"--parallelism.pipeline_parallel_degree={ranks}"])
    assert build._with_time_to_compile(config, resolve_layout(config, 4)).init_timeout_seconds == seconds


FLOAT8 = "--model.converters quantize.linear.float8 --training.local_batch_size 1"
SMALL_HEADS, CONTEXT = "--model.dim 128", "--parallelism.context_parallel_degree 2"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{FLOAT8} --training.seq_len 24", "gives 24. Make it a multiple of 16."),
        (f"{FLOAT8} --training.seq_len 48 {CONTEXT}", "gives 24. Make it a multiple of 32."),
        (f"{FLOAT8} --training.seq_len 48", None),
        (f"{FLOAT8} --training.seq_len 24 --quantize.linear.float8.emulate", None),
        (f"{SMALL_HEADS} --training.mask_documents", "16 or more, not 8"),
        (f"{SMALL_HEADS} {CONTEXT} --parallelism.context_parallel_rotate_method allgather", "16 or more, not 8"),
        (f"{SMALL_HEADS} {CONTEXT} --parallelism.context_parallel_rotate_method alltoall", None),
        ("--training.mask_documents", None),
    ],
)
def test_sizes_that_only_a_gpu_refuses(flags, message):
    config = load_config(flags.split())
    found = list(gpu_problems(config, Run(config).shape, resolve_layout(config, 2)))
    assert [message in problem for problem in found] == ([True] if message else [])


def test_the_launcher_refuses_those_sizes_only_where_there_is_a_gpu(monkeypatch):
    flags = f"{SMALL_HEADS} --training.mask_documents".split()
    monkeypatch.setenv("NGPU", "2")
    monkeypatch.setattr(launch, "log_to_console", lambda shown: None)
    monkeypatch.setattr(launch, "launch", lambda command, ranks: ranks)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert launch.main(flags) == 2
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(UserError, match="FlexAttention"):
        launch.main(flags)


def test_a_gpus_peak_flops_are_looked_up_by_whole_words():
    cards = {"NVIDIA A100-SXM4-80GB": 312, "NVIDIA H200 NVL": 835, "NVIDIA GB200": 2500, "NVIDIA GH200 480GB": 989}
    assert {card: known_peak_flops(card) / 1e12 for card in cards} == cards and known_peak_flops(
        "NVIDIA RTX A1000"
    ) is None
