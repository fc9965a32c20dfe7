import gzip
import http.server
import json
import multiprocessing
import threading
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
import torch

from tests.support import loaders as support
from tests.support.loaders import load_state, make_loaders, saved_state
from torchtitan.config.manager import load_config
from torchtitan.data.streaming import hub_dataset
from torchtitan.data.tokens.encoders import TextEncoder
from torchtitan.errors import JobError, UserError
from torchtitan.run import Run

SEQ_LEN = 16


def write_documents(folder, files, count=200, kind="jsonl", uneven=True):
    for number in range(files):
        rows = [
            {"text": f"<{index:03}>" + "x" * (index * 7 % 23 if uneven else 9)} for index in range(number, count, files)
        ]
        if kind == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{number}.parquet", row_group_size=7)
        else:
            (folder / f"{number}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"dataset": "hf:parquet" if kind == "parquet" else "hf:json", "dataset_path": f"{folder}/*.{kind}"}


def loaders(settings, ranks=1, workers=0, batch=4, state=None):
    defailures = {"seq_len": SEQ_LEN, "stream_lanes": 4, "stream_shuffle_documents": 8}
    config = load_config(overrides={"training": defailures | settings})
    sources = Run(config).open_data(batch).sources
    weights = [source.weight for source in config.training.sources] or [1]
    return make_loaders(sources, weights, seq_len=SEQ_LEN, batch=batch, ranks=ranks, workers=workers, state=state)


def take(loaders, steps):
    return support.take(loaders, steps).inputs


@pytest.mark.parametrize(
    ("files", "kind", "batch", "workers"),
    [
        (1, "jsonl", 6, 0),
        (4, "parquet", 12, 0),
        (33, "jsonl", 6, 0),
        pytest.param(1, "jsonl", 6, 2, marks=pytest.mark.full),
        pytest.param(4, "parquet", 12, 2, marks=pytest.mark.full),
        pytest.param(33, "jsonl", 6, 2, marks=pytest.mark.full),
    ],
)
def test_resuming_with_other_ranks_is_exact_through_several_passes(tmp_path, files, kind, batch, workers):
    settings = write_documents(tmp_path, files, kind=kind)
    expected = take(loaders(settings, batch=batch), 100)
    seen, state = [], None
    for ranks, steps in [(2, 2), (2, 2), (3, 1), (1, 4), (6, 36), (2, 55)]:
        resumed = loaders(settings, ranks, workers, batch, state)
        seen.append(take(resumed, steps))
        state = saved_state(resumed)
    assert torch.equal(torch.cat(seen), expected)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_running_loader_can_load_an_earlier_state_repeatedly(tmp_path, workers):
    (tmp_path / "local.txt").write_text("".join(map(str, range(99))))
    settings = {"sources": [write_documents(tmp_path, 4) | {"weight": 3}, {"dataset_path": f"{tmp_path}/local.txt"}]}
    expected = take(loaders(settings), 40)
    processes_before = set(multiprocessing.active_children())
    running = loaders(settings, ranks=2, workers=workers)
    at_start = saved_state(running)
    take(running, 15)  # each lane is past its first block, so its position includes the library's state
    at_step_15, in_memory = saved_state(running), [loader.state_dict() for loader in running]
    take(running, 25)
    at_step_40 = saved_state(running)

    load_state(running, at_step_15)
    assert set(multiprocessing.active_children()) <= processes_before, "the old workers must have stopped"
    assert torch.equal(take(running, 25), expected[15 * 4 :]) and saved_state(running) == at_step_40
    for loader, state in zip(running, in_memory, strict=True):
        loader.load_state_dict(state)
    assert torch.equal(take(running, 2), expected[15 * 4 : 17 * 4])
    load_state(running, at_start)
    assert torch.equal(take(running, 2), expected[: 2 * 4])


def numbers(inputs):
    """The number of each row's document, where a document fills exactly one sample."""
    return [int(bytes(row[2:5].tolist())) for row in inputs]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("files", "batch"), [(1, 4), (2, 2), (4, 4), (40, 8)])
def test_a_pass_gives_each_document_once_shuffled(tmp_path, files, batch, workers):
    settings = write_documents(tmp_path, files, uneven=False)
    order = numbers(take(loaders(settings, 2, workers, batch), 400 // batch))
    assert sorted(order[:200]) == sorted(order[200:]) == list(range(200)) != order[:200] != order[200:]


def test_a_pass_in_a_mix_gives_each_document_once(tmp_path):
    (tmp_path / "local.txt").write_text("-" * 99)
    streamed = write_documents(tmp_path, 4, count=120, uneven=False) | {"weight": 0.75}
    rows = take(loaders({"sources": [streamed, {"dataset_path": str(tmp_path / "local.txt"), "weight": 0.25}]}, 2), 40)
    assert sorted(numbers(rows[rows[:, 1] == ord("<")])) == list(range(120))


@pytest.mark.parametrize("workers", [0, 2])
def test_buffered_rows_survive_a_resume(tmp_path, workers):
    settings = write_documents(tmp_path, 1, count=20, uneven=False) | {"stream_lanes": 1}
    unbroken, first = numbers(take(loaders(settings, batch=1), 20)), loaders(settings, 1, workers, 1)
    take(first, 5)
    assert numbers(take(loaders(settings, 1, workers, 1, saved_state(first)), 15)) == unbroken[5:]
    assert sorted(unbroken) == list(range(20)) != unbroken


def test_a_rank_tokenizes_only_its_own_lanes(tmp_path, monkeypatch):
    encoded, real = [], TextEncoder.encode_document
    monkeypatch.setattr(TextEncoder, "encode_document", lambda *arguments: encoded.append(1) or real(*arguments))
    take(loaders(write_documents(tmp_path, 1, uneven=False), ranks=4)[:1], 20)
    assert len(encoded) == 21


def test_bad_rows_and_missing_data_are_named(tmp_path):
    settings = write_documents(tmp_path, 1)
    with pytest.raises(UserError, match="no field 'body', only text"):
        loaders(settings | {"text_field": "body"})
    identity = loaders(settings)[0].sources[0].identity
    with (tmp_path / "0.jsonl").open("a") as file:
        file.write('{"text": null}\n')
    assert loaders(settings)[0].sources[0].identity != identity
    with pytest.raises(UserError, match="row 201: 'text' should be text, not null"):
        take(loaders(settings, workers=2), 100)
    with pytest.raises(UserError, match="Cannot stream"):
        loaders(settings | {"dataset_path": f"{tmp_path}/absent.jsonl"})
    (tmp_path / "0.jsonl").write_text('{"text": null}\n')
    with pytest.raises(UserError, match="no usable document"):
        take(loaders(settings | {"skip_bad_documents": True}), 1)


def test_c4_is_the_english_subset_of_a_folder_like_the_hubs(tmp_path):
    files = {"train": "c4-train.json.gz", "validation": "c4-validation.json.gz"}
    listed = "".join(f"  - split: {split}\n    path: {name}\n" for split, name in files.items())
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n- config_name: en\n  data_files:\n{listed}---\n")
    for split, name in files.items():
        (tmp_path / name).write_bytes(gzip.compress(json.dumps({"text": split, "url": ""}).encode()))
    for dataset, text in {"c4": b"train", "c4_validation": b"validation"}.items():
        row = take(loaders({"dataset": dataset, "dataset_path": str(tmp_path)}), 1)[0]
        assert bytes(row[1 : 1 + len(text)].tolist()) == text


def test_a_streams_subset_split_and_field_are_chosen_for_training_and_validation_apart(tmp_path):
    card = "---\nconfigs:\n"
    for subset in ("a", "b"):
        card += f"- config_name: {subset}\n  data_files:\n"
        for split in ("early", "late"):
            card += f"  - split: {split}\n    path: {subset}-{split}.jsonl\n"
            row = {"text": f"{subset} {split} text " * 3, "body": f"{subset} {split} body"}
            (tmp_path / f"{subset}-{split}.jsonl").write_text(json.dumps(row))
    (tmp_path / "README.md").write_text(card + "---\n")
    training = {"dataset": f"hf:{tmp_path}", "dataset_subset": "b", "dataset_split": "early"}
    assert b"b early text" in bytes(take(loaders(training), 1)[0, 1:].tolist())
    validation = training | {"enable": True, "dataset_subset": "a", "dataset_split": "late", "text_field": "body"}
    config = load_config(overrides={"training": training, "validation": validation})
    (corpus,) = Run(config).open_data(4).validation
    assert corpus.row(0, 99).tokens.tolist() == [256, *b"a late body", 257]


@pytest.fixture
def server(tmp_path):
    """Serves tmp_path on loopback. Requests whose numbers are in `failures` get a 503 or a dropped connection."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            state["requests"] += 1
            if state["requests"] not in state["failures"]:
                return super().send_head()
            state["served"]["failures"] += 1
            return self.send_error(503) if state["requests"] % 2 else None

        def log_message(self, *arguments):
            pass

    state = {"requests": 0, "failures": (), "served": Counter()}
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), lambda *rest: Handler(*rest, directory=tmp_path)) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", state
        running.shutdown()


def test_network_errors_are_retried_without_changing_the_order(tmp_path, server, monkeypatch):
    monkeypatch.setattr(hub_dataset, "RETRY_DELAYS", (0.01,) * 7)
    (address, state), local = server, write_documents(tmp_path, 4)
    expected = take(loaders(local), 80)
    served = local | {"dataset_path": ",".join(f"{address}/{number}.jsonl" for number in range(4))}
    assert torch.equal(take(loaders(served, workers=2), 80), expected)

    flaky = loaders(served)
    state["failures"] = [state["requests"] + later for later in (1, 2, 3, 8, 9, 15, 20, 21)]
    assert torch.equal(take(flaky, 80), expected) and state["served"]["failures"] >= 5
    state["failures"] = range(10**6)
    with pytest.raises(JobError, match="after 8 tries"):
        take(flaky, 400)
