"""Random sequences of starts, kills, rollbacks, corruption and changed settings, against a model of the run."""

import itertools
import json
import os
import random
import shutil
import signal
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.integration.test_history import contents
from tests.support.jobs import read_metrics
from tests.support.scenarios import full_rows
from torchtitan.data.loader import Loader
from torchtitan.metrics.reporter import Reporter
from torchtitan.utils.remote import Url, s3

KEEP, SEQ_LEN = 3, 4
# A source's tokens count up from a start of its own, so a sequence's first token tells which it is.
SOURCES = {"a": range(0, 93), "b": range(100, 161), "c": range(170, 199)}
SETTINGS = {"checkpoint.enable": True, "checkpoint.interval": 2, "checkpoint.keep_latest_k": KEEP}
SETTINGS |= {"model.n_layers": 1, "training.seq_len": SEQ_LEN, "training.global_batch_size": 4}
SETTINGS |= {"training.dataset_path": None, "lr_scheduler.total_steps": 1000}
ACTIONS = ("train", "kill", "restart", "roll back", "roll back and kill", "change the mix", "idle")
ACTIONS += ("corrupt the newest", "budget in tokens", "restart from config.toml")


def observe(journal, fatal_event):
    """Records each step's sequences and loss. Rank 0 dies at one of its events: a step's end, a folder's rename,
    or a change to a bucket other than its lease and the files within an attempt.
    """
    events, rank, rows = itertools.count(1), os.environ["RANK"], []

    def event():
        if rank == "0" and next(events) == fatal_event:
            os.kill(os.getpid(), signal.SIGKILL)

    def next_batch(loader, real=Loader.next_batch):
        batch = real(loader)
        rows[:] = batch.inputs[:, 0].tolist()
        return batch

    def report(reporter, record, *args, real=Reporter.step, **options):
        with Path(f"{journal}-{rank}").open("a") as file:
            file.write(json.dumps([record.step, record.loss, rows]) + "\n")
        real(reporter, record, *args, **options)
        event()

    def counting(real):
        def rename(path, target):
            if path.is_dir():
                event()
            return real(path, target)

        return rename

    def write(url, blocks, real=s3.write):
        if url.name == "manifest.json" or "/attempt-" not in url.parent.path:
            event()
        return real(url, blocks)

    def delete(urls, real=s3.delete):
        if not urls[0].name.startswith(".access-"):
            event()
        real(urls)

    s3.write, s3.delete = write, delete
    Loader.next_batch, Reporter.step = next_batch, report
    Path.rename, Path.replace = counting(Path.rename), counting(Path.replace)


def describe(folders):
    """Each checkpoint's folder, by its step and the description of the job that wrote it."""
    manifests = {folder: json.loads((folder / "manifest.json").read_text()) for folder in folders}
    return {(each["step"], each["config"]["job"]["description"]): folder for folder, each in manifests.items()}


@dataclass
class InFolder:
    """Reads the stored layout without the code under test, as does `InBucket`."""

    path: Path
    most_events = 5

    def everything(self):
        return describe(path.parent for path in self.path.glob("**/step-*/manifest.json"))

    def live(self):
        """Excludes the checkpoints that a killed job was archiving."""
        record = self.path / "set-aside/.branch.draft/branch.json"
        leaving = json.loads(record.read_text())["saves"] if record.exists() else []
        found = self.everything().items()
        return {save: folder for save, folder in found if folder.parent == self.path and save[0] not in leaving}


@dataclass
class InBucket:
    path: Url
    most_events = 12

    def glob(self, pattern):
        return [info.url for info in self.path.scan(recursive=True) if info.url.relative_to(self.path).match(pattern)]

    def everything(self):
        trash = {url.name for url in self.glob(".pending/*.trash")}
        folders = (url.parent for url in self.glob("step-*/attempt-*/manifest.json"))
        return describe(folder for folder in folders if f"{folder.parent.name}.{folder.name}.trash" not in trash)

    def live(self):
        records = (json.loads(url.read_text()) for url in self.glob("set-aside/*/branch.json"))
        archived = {name for record in records for name in record["attempts"].values()}
        return {save: folder for save, folder in self.everything().items() if folder.name not in archived}


@dataclass
class Model:
    jobs: object
    folder: Path
    stored: InFolder | InBucket
    chance: random.Random
    most_ranks: int
    command: dict = field(default_factory=dict)
    has_saved: bool = False  # since the command last asked to roll back
    lineages: dict = field(default_factory=lambda: {None: []})  # for each checkpoint, its steps' losses and sequences
    numbers: itertools.count = field(default_factory=itertools.count)

    def history(self):
        """Oldest first."""
        return sorted(self.stored.live())

    def everything(self):
        return set(self.stored.everything())

    def draw_mix(self):
        names = ["a", *self.chance.sample(["b", "c"], self.chance.randint(0, 2))]
        self.chance.shuffle(names)
        tables = [{"dataset_path": f"{self.folder}/{name}.npy", "weight": self.chance.randint(1, 4)} for name in names]
        return {"training.sources": tables}

    def act(self, action):
        history = self.history()
        if action.startswith("roll back") and history:
            step = self.chance.choice(history[:-1] or history)[0]
            self.command |= {"checkpoint.load_step": step, "checkpoint.branch": f"try {next(self.numbers)}"}
            self.has_saved = False
        elif action in ("train", "change the mix", "corrupt the newest", "restart from config.toml"):
            self.command = {"training.sources": self.command["training.sources"]}
            self.command |= self.draw_mix() if action == "change the mix" else {}
        if action == "corrupt the newest" and len(history) > 1:
            shard = self.stored.live()[history.pop()] / "__0_0.distcp"
            shard.write_bytes(bytes(len(shard.read_bytes())))
        if isinstance(self.stored, InBucket) and action in ("restart", "roll back", "change the mix"):
            shutil.rmtree(self.folder / "dump")  # new machines
        rolls_back = "checkpoint.load_step" in self.command and not self.has_saved
        start = next((s for s in history[::-1] if not rolls_back or s[0] == self.command["checkpoint.load_step"]), None)
        first = start[0] if start else 0
        if action == "idle" and start:
            before = contents(self.folder / "dump"), self.everything(), self.history()
            self.run(start, first, None)
            assert (contents(self.folder / "dump"), self.everything(), self.history()) == before
            return
        last_step, changes = first + self.chance.randint(3, 6), {}
        if action in ("budget in tokens", "corrupt the newest"):
            changes = {"training.steps": None, "training.max_tokens": last_step * 4 * SEQ_LEN}
        elif action == "restart from config.toml":
            changes = {"job.config_file": self.folder / "dump/config.toml"}
        fatal_event = self.chance.randint(1, self.stored.most_events) if "kill" in action else None
        self.run(start, last_step, fatal_event, changes)

    def run(self, start, last_step, fatal_event, changes=()):
        name, ranks = f"job-{next(self.numbers)}", self.chance.randint(1, self.most_ranks)
        before, in_history = self.everything(), self.history()
        own = {"job.description": name, "job.dump_folder": self.folder / "dump", "training.steps": last_step}
        if isinstance(self.stored, InBucket):
            own |= {"checkpoint.folder": self.stored.path, "checkpoint.lease_seconds": 0.5}
        settings = SETTINGS | self.command | own | {"training.local_batch_size": 4 // ranks} | dict(changes)
        job = self.jobs.start(settings, ranks, prepare=partial(observe, self.folder / name, fatal_event)).wait()
        assert job.statuses[0] in ((0, -signal.SIGKILL) if fatal_event else (0,)), job.output

        journals = [map(json.loads, path.read_text().splitlines()) for path in sorted(self.folder.glob(f"{name}-*"))]
        lineage = list(self.lineages[start])
        for entries in zip(*journals, strict=False):
            step, loss, _ = entries[0]
            assert step == len(lineage) + 1, "the job started from another checkpoint"
            lineage.append((loss, [token for entry in entries for token in entry[2]]))
            self.lineages[step, name] = list(lineage)
        assert fatal_event or len(lineage) == last_step
        self.has_saved |= any(maker == name for _, maker in self.everything())
        for save in before - self.everything():
            newer = [step for step, _ in self.history() if step > save[0]]
            assert save in in_history and save[0] <= start[0] and len(newer) >= KEEP, f"{save} is gone"

    def check(self):
        if not self.history():
            return
        lineage, lines = self.lineages[self.history()[-1]], read_metrics(self.folder / "dump")
        assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
        assert [line["loss"] for line in lines[: len(lineage)]] == [loss for loss, _ in lineage]
        assert all(self.lineages[save] == lineage[: save[0]] for save in self.history())
        for tokens in SOURCES.values():
            taken, count = [first for _, rows in lineage for first in rows if first in tokens], len(tokens) // SEQ_LEN
            for one_pass in (taken[start : start + count] for start in range(0, len(taken), count)):
                assert len(set(one_pass)) == len(one_pass), "a sequence came again before its epoch had ended"


@pytest.mark.parametrize(
    ("place", "seed", "rounds", "most_ranks"),
    [
        ("folder", 0, 1, 1),
        *full_rows(*(("folder", seed, 4, 2) for seed in range(1, 5)), ("bucket", 0, 1, 1), ("bucket", 1, 3, 2)),
    ],
)
def test_any_sequence_of_starts_leaves_one_history(jobs, tmp_path, request, place, seed, rounds, most_ranks):
    for name, tokens in SOURCES.items():
        np.save(tmp_path / f"{name}.npy", np.array(tokens, np.uint16))
    stored = InBucket(request.getfixturevalue(place)) if place == "bucket" else InFolder(tmp_path / "dump/checkpoint")
    model = Model(jobs, tmp_path, stored, random.Random(seed), most_ranks)
    model.command = model.draw_mix()
    for action in ["train", *model.chance.sample(ACTIONS * rounds, len(ACTIONS) * rounds), "restart"]:
        print(action, model.history())
        model.act(action)
        model.check()
    assert model.everything() > set(model.history()), "nothing was archived"
