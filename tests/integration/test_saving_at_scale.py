"""What a save and a resume do once, or on one rank only, so that they stay quick on hundreds of ranks."""

import json
import os
import pickle
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from torchtitan.checkpoint import writer
from torchtitan.checkpoint.manifest import Manifest, tensor_file_name
from torchtitan.checkpoint.saver import Saver
from torchtitan.checkpoint.writer import Shard, assign_writers
from torchtitan.cli import export
from torchtitan.data.loader import Loader
from torchtitan.distributed.host import HostGroup
from torchtitan.errors import JobError
from torchtitan.hf import exporting as hf_export

SETTINGS = {"checkpoint.enable": True, "checkpoint.interval": 1, "checkpoint.async_mode": "async", "model.n_layers": 1}
SETTINGS |= {"training.local_batch_size": 12, "training.steps": 4, "lr_scheduler.total_steps": 10}
SHARD_BYTES = 40_000


def lanes_of(rank, step):
    """Values that appear and change size, as a stream's do."""
    return {f"lane.{rank}.{lane}": "x" * (step * 100 + rank) for lane in range(step * rank)}


def keep_a_journal(folder):
    """Records file reads and writes, planning and pickling, each under the step of the latest save."""
    rank, step = int(os.environ["RANK"]), 0

    def note(*event):
        with open(folder / f"journal-{rank}", "a") as file:  # noqa: PTH123
            file.write(json.dumps([step, *event]) + "\n")

    def watch(owner, name, describe):
        real = getattr(owner, name)

        def watched(*args, **options):
            if event := describe(*args, **options):
                note(*event)
            return real(*args, **options)

        setattr(owner, name, watched)

    def saving(saver, number, **options):
        nonlocal step
        saver.wait()
        step = number

    def opening(path, mode="r", *args, **options):
        return "step-" in str(path) and ("write" if "w" in mode else "read", path.name)

    watch(Saver, "save", saving)
    watch(Path, "open", opening)
    watch(hf_export, "save_file", lambda tensors, path, **options: ("write", path.name))
    watch(pickle, "load", lambda file: ("unpickle", Path(file.name).name))
    watch(writer, "assign_writers", lambda held, balance: ("plan", len(held)))
    watch(writer, "pickled_items", lambda items: ("pickle", len(items)))
    for name in ("all_gather_object", "gather_object", "scatter_object_list", "broadcast_object_list"):
        watch(dist, name, lambda *args, name=name, **options: ("objects", name))
    Loader.state_dict = lambda loader, real=Loader.state_dict: real(loader) | lanes_of(rank, step)
    hf_export.SHARD_BYTES = SHARD_BYTES


def run(jobs, settings, ranks=2):
    folder = jobs.new_folder("journals")
    job = jobs.run(SETTINGS | settings, ranks, prepare=partial(keep_a_journal, folder))
    journals = [list(map(json.loads, (folder / f"journal-{rank}").read_text().splitlines())) for rank in range(ranks)]

    def events(rank, kind, *steps):
        return [detail for step, what, detail in journals[rank] if what == kind and step in steps]

    return job, events


@pytest.fixture(scope="module")
def saved(jobs):
    return run(jobs, {"checkpoint.last_save_model_only": True, "checkpoint.last_save_in_hf": True})


def loaded_by_torch(folder, scratch):
    dcp_to_torch_save(folder, scratch / "state.pt")
    return torch.load(scratch / "state.pt")


def test_later_saves_plan_nothing_and_each_rank_pickles_only_its_own_values(saved, tmp_path):
    job, events = saved
    assert [events(0, "plan", step) for step in (1, 2, 3, 4)] == [[2], [], [], [2]], "the last has only weights"
    state = loaded_by_torch(job.dump / "checkpoint/step-3", tmp_path)
    values = ("dataloader", "train_state", "lr_scheduler", "spike_limit")
    shared = sum(len(state[entry]) for entry in values) - len(lanes_of(1, 3))
    for rank in (0, 1):
        assert "gather_object" in events(rank, "objects", 1) and not events(rank, "unpickle", 2, 3)
        assert events(rank, "objects", 2, 3) == ["broadcast_object_list"] * 2, "only each attempt's location"
        assert events(rank, "pickle", 3) == [shared + len(lanes_of(rank, 3))] * 3


def test_a_reused_plan_holds_new_values_and_the_last_save_its_own_entries(saved, tmp_path):
    job, _ = saved
    for step in (2, 3):
        state = loaded_by_torch(job.dump / f"checkpoint/step-{step}", tmp_path)
        lanes = {key: value for key, value in state["dataloader"].items() if key.startswith("lane.")}
        assert {key: json.loads(value.numpy().tobytes()) for key, value in lanes.items()} == lanes_of(1, step)
        assert state["train_state"]["step"] == state["optimizer"]["state.norm.weight.step"] == step
    last = loaded_by_torch(job.dump / "checkpoint/step-4", tmp_path)
    torch.testing.assert_close(last, job.whole("weights"), rtol=0, atol=0)


def test_a_save_reads_nothing_back(saved):
    job, events = saved
    for rank in (0, 1):
        assert tensor_file_name(rank) in events(rank, "write", 3) and not events(rank, "read", 1, 2, 3)
    for folder in job.dump.glob("checkpoint/step-*"):
        manifest = Manifest.read(folder)
        manifest.verify(folder)
        present = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
        assert present == {*manifest.files, "manifest.json"}


def test_ranks_share_the_export_which_equals_the_commands(saved, tmp_path, monkeypatch):
    job, events = saved
    step, loads = job.dump / "checkpoint/step-4", []
    monkeypatch.setattr(pickle, "load", lambda file, real=pickle.load: loads.append(file.name) or real(file))
    export.main([str(step), str(tmp_path), "--shard_gb", str(SHARD_BYTES / 1e9)])
    assert loads == [str(step / ".metadata")]
    assert all(path.read_bytes() == (step / path.name).read_bytes() for path in tmp_path.iterdir())
    shards = sorted(path.name for path in tmp_path.glob("*.safetensors"))
    assert len(shards) > 3
    for rank in (0, 1):
        written, read = ([name for name in events(rank, kind, 4) if name in shards] for kind in ("write", "read"))
        assert written == read == shards[rank::2] and events(rank, "unpickle", 4) == [".metadata"]


def test_a_resume_unpickles_once_and_each_rank_checks_the_file_that_it_wrote(jobs, saved, tmp_path):
    dump = shutil.copytree(saved[0].dump, tmp_path / "dump")
    job, events = run(jobs, {"job.dump_folder": dump, "checkpoint.load_step": 3, "checkpoint.load_only": True})
    torch.testing.assert_close(job.whole("weights"), saved[0].whole("weights"), rtol=0, atol=0)
    for rank in (0, 1):
        assert events(rank, "unpickle", 0) == [".metadata"]
        assert next(name for name in events(rank, "read", 0) if name.endswith(".distcp")) == tensor_file_name(rank)


@pytest.mark.filterwarnings("ignore:.*assuming the intent")
def test_a_start_from_another_programs_folder_unpickles_once(jobs, saved, tmp_path):
    dcp.save(saved[0].whole("weights"), checkpoint_id=tmp_path, no_dist=True)
    settings = {"checkpoint.initial_load_path": tmp_path, "checkpoint.enable": False, "training.steps": 1}
    _, events = run(jobs, settings | {"checkpoint.async_mode": None, "checkpoint.interval": None}, ranks=1)
    assert events(0, "unpickle", 0) == [".metadata"]


def test_tensors_that_change_in_any_way_get_a_new_plan(tmp_path):
    square, one_writer = torch.arange(36.0).view(6, 6), writer.Writer(HostGroup.single_process())
    states = [
        {"a": square, "b": square[0]},
        {"b": square[1], "a": square.t()},
        {"a": square.view(4, 9), "b": square[0]},
        {"a": square.view(4, 9).int(), "b": square[:, 0]},
        {"a": square.bfloat16(), "c": square[:0], "d": square[:1, 3], "e": square[2, 2] > 0},
    ]
    for state in states:
        snapshot = writer.Snapshot.of({(name,): tensor for name, tensor in state.items()})
        for form in (snapshot, snapshot.copied(torch.Tensor.contiguous)):
            one_writer.write(form, tmp_path)
            torch.testing.assert_close(loaded_by_torch(tmp_path, tmp_path), state, rtol=0, atol=0)


def rows(start, count, dtype=torch.float32):
    return Shard(dtype, (8, 100), (start, 0), (count, 100))


def test_replicas_share_the_writing():
    shares, entries = assign_writers([{("a",): rows(start, 4), ("b",): rows(start, 4)} for start in (0, 4, 0, 4)])
    assert shares == [[("a",)], [("a",)], [("b",)], [("b",)]] and len(entries["a",].chunks) == 2


@pytest.mark.parametrize("other", [rows(4, 3), rows(3, 4), rows(4, 4, torch.int32)])
def test_shards_with_a_gap_an_overlap_or_two_types_are_not_saved(other):
    with pytest.raises(JobError, match="shards of a do not"):
        assign_writers([{("a",): rows(0, 4)}, {("a",): other}])
