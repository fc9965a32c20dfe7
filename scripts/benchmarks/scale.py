"""What saving and resuming Llama 405B cost rank 0 of 512, under FSDP with a fake process group.

A few layers are saved at their real size, and times are scaled to all 126 by the number of tensors. What the other 511
ranks would send is derived from what rank 0 sends; receiving it is timed, and deriving it is not. To measure another
checkout, such as a release that saves through dcp.save, put it on PYTHONPATH.
"""

import argparse
import gc
import inspect
import json
import os
import pickle
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from benchmarks.harness import judge
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from torchtitan._compat.process_groups import start_fake_group
from torchtitan.checkpoint.folder import CheckpointFolder
from torchtitan.checkpoint.identity import RunIdentity
from torchtitan.checkpoint.saver import Saver
from torchtitan.checkpoint.state import SavedTensors
from torchtitan.config.manager import load_config
from torchtitan.models.registry import architecture
from torchtitan.run import Run

RANKS, LAYERS, EXPORT_SHARDS = 512, 126, 506
VOCABULARY = 128_512  # the next multiple of the ranks, so that all pieces of a tensor are alike


class Peers:
    """Answers the collectives of a save for ranks 1 to 511."""

    def __init__(self, saver: Any) -> None:
        self.saver, self.deriving_seconds = saver, 0.0
        self.messages: dict[Any, list[bytes]] = {}
        self.sent: list[Any] = []  # what rank 0 last scattered
        saver._host.size = RANKS
        dist.all_gather_object, dist.gather_object = self.all_gather_object, self.gather_object
        dist.scatter_object_list, dist.broadcast_object_list = self.scatter_object_list, self.broadcast_object_list
        dist.all_reduce, dist.gather = self.all_reduce, self.gather
        self.incoming: list[bytes] = []
        if writer := sys.modules.get("torchtitan.checkpoint.writer"):
            self.real_collect, writer.collect = writer.collect, self.collect

    def collect(self, host: Any, content: bytes) -> list[bytes]:
        self.incoming = self.contents_like(content)
        return self.real_collect(host, content)

    def derived(self, kind: Any, message_of: Callable[[int], bytes]) -> list[bytes]:
        if kind not in self.messages:
            started = time.thread_time()
            self.messages[kind] = [message_of(rank) for rank in range(1, RANKS)]
            self.deriving_seconds += time.thread_time() - started
        return self.messages[kind]

    def all_gather_object(self, results: list[Any], own: Any, group: Any = None) -> None:
        message = pickle.dumps(own)
        results[:] = [pickle.loads(message) for _ in results]

    def broadcast_object_list(self, object_list: list[Any], *_: Any, **__: Any) -> None:
        pickle.dumps(object_list)

    def scatter_object_list(
        self, scatter_object_output_list: list[Any], scatter_object_input_list: Any, **_: Any
    ) -> None:
        self.sent = scatter_object_input_list
        scatter_object_output_list[0] = pickle.loads([pickle.dumps(item) for item in self.sent][0])  # noqa: RUF015

    def gather_object(self, obj: Any, object_gather_list: list[Any], **_: Any) -> None:
        messages = self.derived(type(obj), lambda rank: pickle.dumps(self.object_of(rank, obj)))
        object_gather_list[:] = [obj, *map(pickle.loads, messages)]

    def object_of(self, rank: int, own: Any) -> Any:
        if isinstance(own, dict):  # our pieces
            moved = {piece: moved_piece(piece, rank) for piece in own.values()}
            return {key: moved[piece] for key, piece in own.items()}
        if isinstance(own, dcp.SavePlan):
            return replace(own, items=[moved_item(item, rank) for item in own.items])
        first, file = own[0], f"__{rank}_0.distcp"  # DCP's results of writing
        return [
            replace(first, index=item.index, storage_data=replace(first.storage_data, relative_path=file))
            for item in self.sent[rank].items
        ]

    def all_reduce(self, values: torch.Tensor, group: Any = None) -> None:
        if len(values) == RANKS:  # the lengths of the messages that are gathered next
            values[1:] = torch.tensor([len(content) for content in self.incoming])

    def gather(self, own: torch.Tensor, rows: list[torch.Tensor], **_: Any) -> None:
        received = rows[0]._base.numpy()
        for row, content in zip(received, [own.numpy().tobytes(), *self.incoming], strict=True):
            row.data[: len(content)] = content

    def contents_like(self, own: bytes) -> list[bytes]:
        if own.startswith(b"{"):  # checksums; the other ranks' files are not written here, so rank 0's stands in
            return [json.dumps({"__0_0.distcp": json.loads(own)["__0_0.distcp"]}).encode()] * (RANKS - 1)
        if b"tok_embeddings" not in own:  # counters and the loader's state
            return [own] * (RANKS - 1)
        held = self.messages[dict]

        def places_of(rank: int) -> bytes:
            writer, pieces = type(self.saver._writer)(SimpleNamespace(rank=rank)), pickle.loads(held[rank - 1])
            return writer._placed({key: pieces[key] for key in self.sent[rank]}, 0)

        return self.derived("places", places_of)


def moved_piece(piece: Any, rank: int) -> Any:
    return piece._replace(offsets=(rank * piece.sizes[0], *piece.offsets[1:])) if piece.sizes != piece.whole else piece


def moved_item(item: Any, rank: int) -> Any:
    chunk = item.tensor_data.chunk
    if chunk.sizes == item.tensor_data.size:
        return item
    offsets = torch.Size([rank * chunk.sizes[0], *chunk.offsets[1:]])
    data = replace(item.tensor_data, chunk=ChunkStorageMetadata(offsets, chunk.sizes))
    return replace(item, index=MetadataIndex(item.index.fqn, offsets), tensor_data=data)


def build_saver(layers: int, folder: Path) -> Any:
    flags = f"--model.flavor 405B --model.n_layers {layers} --model.vocab_size {VOCABULARY} --checkpoint.enable"
    flags += " --checkpoint.async_mode async --checkpoint.keep_latest_k 2"
    config = load_config([*flags.split(), "--job.dump_folder", str(folder)])
    shape, mesh = Run(config).shape, init_device_mesh("cpu", (RANKS,))
    with torch.device("meta"):
        sizes = {name: weight.shape for name, weight in architecture("llama3").build(shape).named_weights()}

    def sharded(name: str) -> DTensor:
        return DTensor.from_local(torch.ones(sizes[name][0] // RANKS, *sizes[name][1:]), mesh, [Shard(0)])

    weights = {name: sharded(name) for name in sizes}
    moments = {f"state.{name}.{key}": sharded(name) for name in sizes for key in ("exp_avg", "exp_avg_sq")}
    entries = {
        "optimizer": moments | {f"state.{name}.step": torch.ones(()) for name in sizes},
        "lr_scheduler": {"last_epoch": 1},
        "dataloader": {"windows": 1, "source.0.lane": []},
        "train_state": {"step": 1},
    }
    host = SimpleNamespace(size=1, gather=lambda value: [value])
    offered = {
        "config": config,
        "run": RunIdentity("llama3", asdict(shape), None, {}, "", RANKS),
        "tokenizer": None,
        "folder": CheckpointFolder(folder),
        "model": SimpleNamespace(state_dict=weights.copy, shape=shape),
        "states": {name: SimpleNamespace(state_dict=entry.copy) for name, entry in entries.items()},
        "world": SimpleNamespace(host=host, device=torch.device("cpu")),
        "carried": {},
        "device": torch.device("cpu"),
        "damaged_steps": set(),
    }
    return Saver(**{name: offered[name] for name in inspect.signature(Saver).parameters})


def start_save(saver: Any, step: int) -> float:
    """Returns the CPU time of the training thread's part."""
    saver.states["dataloader"].state_dict()["source.0.lane"].append(step)  # so that it grows, as a stream's does
    started = time.thread_time()
    saver.save(step)
    return time.thread_time() - started


def cpu_seconds_of_save(saver: Any, peers: Peers, step: int) -> tuple[float, float]:
    """In the training thread, and in the background."""
    before = saver._thread.submit(time.thread_time).result() - peers.deriving_seconds
    in_front = start_save(saver, step)
    saver.wait()
    return in_front, saver._thread.submit(time.thread_time).result() - peers.deriving_seconds - before


def only_python() -> None:
    sum(range(2000))


def small_operations(tensor: torch.Tensor = torch.zeros(8)) -> None:  # noqa: B008
    """Each one gives up the GIL and must win it back, as a launch of a GPU kernel does."""
    for _ in range(20):
        tensor.add_(1)


def rate(work: Callable[[], None], is_over: Callable[[], bool]) -> tuple[float, float]:
    """Calls a second, and seconds."""
    started, calls = time.perf_counter(), 0
    while not calls or not is_over():
        work()
        calls += 1
    seconds = time.perf_counter() - started
    return calls / seconds, seconds


def rate_during_save(saver: Any, step: int, work: Callable[[], None], limit: float) -> tuple[float, float]:
    """Against the rate just before and after, from the end of the copy to the commit or `limit`; and how long."""

    def undisturbed() -> float:
        end = time.perf_counter() + 0.3
        return rate(work, lambda: time.perf_counter() > end)[0]

    before, done = undisturbed(), threading.Event()
    start_save(saver, step)
    saver._pending.add_done_callback(lambda _: done.set())
    end = time.perf_counter() + limit
    during, seconds = rate(work, lambda: done.is_set() or time.perf_counter() > end)
    saver.wait()
    return 2 * during / (before + undisturbed()), seconds


@contextmanager
def timing_unpickling() -> Iterator[list[float]]:
    times, load = [], pickle.load

    def timed(file: Any) -> Any:
        started = time.thread_time()
        metadata = load(file)
        times.append(time.thread_time() - started)
        return metadata

    pickle.load = timed
    yield times
    pickle.load = load


def report_reading(saver: Any, scale: float) -> None:
    """The loads that a resume and an export make, without the tensors' bytes, which other ranks would have written."""
    nothing: Any = torch.futures.Future()
    nothing.set_result(None)
    dcp.FileSystemReader.read_data = lambda *_: nothing
    weights, folder = saver.model.state_dict(), saver.last_saved
    print(f".metadata: {(folder / '.metadata').stat().st_size * scale / 1e6:,.0f} MB")
    with timing_unpickling() as times:
        saved = SavedTensors(folder)
        saved.read(weights)
        for name, entry in saver.states.items():
            template = {key: value for key, value in entry.state_dict().items() if not isinstance(value, list)}
            saved.read(template, f"{name}.")
        print(f"a resume unpickles it {len(times)} times, in {sum(times) * scale:,.1f} s")
        times.clear()
        saved = SavedTensors(folder)
        opening = len(times)
        saved.read({"norm.weight": saved.empty_like("norm.weight")})
        times += times[opening:] * (EXPORT_SHARDS - 1)
        print(f"an export of {EXPORT_SHARDS} shards unpickles it {len(times)} times, in {sum(times) * scale:,.1f} s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=6, help="how long to measure each rate (default: 6)")
    options = parser.parse_args()
    torch.set_num_threads(1)
    start_fake_group(0, RANKS)
    with tempfile.TemporaryDirectory() as folder:
        saver = build_saver(options.layers, Path(folder))
        peers, tensors = Peers(saver), len(saver.model.state_dict())
        scale = ((tensors - 3) / options.layers * LAYERS + 3) / tensors
        print(f"{Path(inspect.getfile(Saver)).parents[2]}: {options.layers} layers, times × {scale:.1f}")
        print(f"load on the machine's {os.cpu_count()} cores: {os.getloadavg()[0]:.1f}")
        gc.freeze()
        gc.disable()  # as while training
        for step, name in enumerate(("the first save", "a later save"), 1):
            in_front, behind = (seconds * scale for seconds in cpu_seconds_of_save(saver, peers, step))
            print(
                f"{name}: {behind:,.1f} s of CPU in the background, after {in_front:,.1f} s for the check and the copy"
            )
        steps, met = iter(range(3, 1000)), []
        for work in (only_python, small_operations):
            ratios, end = [], time.perf_counter() + options.seconds
            while time.perf_counter() < end:
                ratio, seconds = rate_during_save(saver, next(steps), work, limit=2 * options.seconds)
                ratios.append(ratio)
            what = f"training rate with {work.__name__}, over {len(ratios)} saves of about {seconds:.1f} s"
            met.append(judge(what, ratios, at_least=0.8))
        gc.enable()
        report_reading(saver, scale)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
