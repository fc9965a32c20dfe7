"""What saving and resuming Llama 405B cost on rank 0 of 512, under FSDP with a fake process group.

A few layers are saved at their real size, and the times are scaled to all 126 by the number of tensors. The messages of
the other 511 ranks are derived from rank 0's. Receiving them is timed, and deriving them is not.
"""

import argparse
import gc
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
from multiprocessing.reduction import ForkingPickler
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
from torchtitan.checkpoint.manifest import RunIdentity, tensor_file_name
from torchtitan.checkpoint.saver import Saver
from torchtitan.checkpoint.state import CheckpointReader, encode_value
from torchtitan.checkpoint.storage import open_storage
from torchtitan.checkpoint.writer import pickle_storage_data
from torchtitan.config.manager import load_config
from torchtitan.distributed.host import HostGroup
from torchtitan.models.registry import architecture
from torchtitan.run import Run

RANKS, LAYERS, EXPORT_SHARDS = 512, 126, 506
VOCABULARY = 128_512  # rounded up to a multiple of RANKS, so that all shards of a tensor have the same shape


class Peers:
    """Replaces torch.distributed's collectives, and plays ranks 1 to 511 in them."""

    def __init__(self, saver: Any) -> None:
        self.deriving_seconds = 0.0
        self.messages: dict[Any, list[bytes]] = {}  # the peers' messages, by kind
        self.scattered: list[Any] = []  # what rank 0 last scattered
        self.incoming: list[bytes] = []  # the peers' contents in the current gather_bytes
        for name in ("gather_object", "scatter_object_list", "broadcast_object_list", "all_reduce", "gather"):
            setattr(dist, name, getattr(self, name))
        self.real_gather_bytes = saver._host.gather_bytes
        saver._host.gather_bytes = self.gather_bytes
        saver._host.size = RANKS

    def derived(self, kind: Any, message_of: Callable[[int], bytes]) -> list[bytes]:
        if kind not in self.messages:
            started = time.thread_time()
            self.messages[kind] = [message_of(rank) for rank in range(1, RANKS)]
            self.deriving_seconds += time.thread_time() - started
        return self.messages[kind]

    def broadcast_object_list(self, object_list: list[Any], *_: Any, **__: Any) -> None:
        pickle.dumps(object_list)

    def scatter_object_list(
        self, scatter_object_output_list: list[Any], scatter_object_input_list: Any, **_: Any
    ) -> None:
        self.scattered = scatter_object_input_list
        messages = [pickle.dumps(item) for item in self.scattered]
        scatter_object_output_list[0] = pickle.loads(messages[0])

    def gather_object(self, obj: Any, object_gather_list: list[Any], **_: Any) -> None:
        if isinstance(obj, dcp.SavePlan) and dcp.SavePlan in self.messages:  # a cached plan is not sent again
            messages = [pickle.dumps(dcp.SavePlan([], usable=False))] * (RANKS - 1)
        else:
            messages = self.derived(type(obj), lambda rank: pickle.dumps(self.object_of(rank, obj)))
        object_gather_list[:] = [obj, *map(pickle.loads, messages)]

    def object_of(self, rank: int, own: Any) -> Any:
        """What `rank` would send to a gather in which rank 0 sends `own`."""
        if isinstance(own, dict):  # our writer's shards
            shifted = {shard: shifted_shard(shard, rank) for shard in own.values()}
            return {key: shifted[shard] for key, shard in own.items()}
        if isinstance(own, dcp.SavePlan):
            return replace(own, items=[shifted_write_item(item, rank) for item in own.items])
        result, file_name = own[0], tensor_file_name(rank)  # DCP's WriteResults
        return [
            replace(result, index=item.index, storage_data=replace(result.storage_data, relative_path=file_name))
            for item in self.scattered[rank].items
        ]

    def gather_bytes(self, content: bytes) -> list[bytes]:
        self.incoming = self.contents_like(content)
        return self.real_gather_bytes(content)

    def all_reduce(self, values: torch.Tensor, group: Any = None) -> None:
        if len(values) == RANKS:  # the lengths of the contents that are gathered next
            values[1:] = torch.tensor([len(content) for content in self.incoming])

    def gather(self, own: torch.Tensor, rows: list[torch.Tensor], **_: Any) -> None:
        received = rows[0]._base.numpy()  # [RANKS, padded length]
        for row, content in zip(received, [own.numpy().tobytes(), *self.incoming], strict=True):
            row.data[: len(content)] = content

    def contents_like(self, own: bytes) -> list[bytes]:
        """What the peers would send to a gather_bytes in which rank 0 sends `own`."""
        if own.startswith(b"{"):  # checksums; the peers' files are not written here, so rank 0's stands in
            name = tensor_file_name(0)
            return [json.dumps({name: json.loads(own)[name]}).encode()] * (RANKS - 1)
        if b"tok_embeddings" not in own:  # metadata of the counters and the loader's state
            return [own] * (RANKS - 1)

        def storage_data_of(rank: int) -> bytes:
            shards = pickle.loads(self.messages[dict][rank - 1])
            return pickle_storage_data({key: shards[key] for key in self.scattered[rank]}, rank, offset=0)

        return self.derived("storage_data", storage_data_of)


def shifted_shard(shard: Any, rank: int) -> Any:
    if shard.sizes == shard.global_shape:
        return shard
    return shard._replace(offsets=(rank * shard.sizes[0], *shard.offsets[1:]))


def shifted_write_item(item: Any, rank: int) -> Any:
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
        "dataloader": {"windows": 1, "history": [{"global_batch_size": RANKS}], "source.0.lane": []},
        "train_state": {"step": 1},
    }
    fake: Any = SimpleNamespace(
        model=SimpleNamespace(state_dict=weights.copy),
        states={name: SimpleNamespace(state_dict=entry.copy) for name, entry in entries.items()},
        world=SimpleNamespace(host=HostGroup.single_process(), device=torch.device("cpu")),
    )
    identity = RunIdentity("llama3", asdict(shape), None, {}, "", RANKS)
    return Saver(config, identity, None, open_storage(folder), fake.model, fake.states, fake.world, {})


def start_save(saver: Any, step: int) -> float:
    """Returns the CPU time of the training thread's part."""
    saver.states["dataloader"].state_dict()["source.0.lane"].append(step)  # so that it grows, as a stream's does
    started = time.thread_time()
    saver.save(step)
    return time.thread_time() - started


def cpu_seconds_of_save(saver: Any, peers: Peers, step: int) -> tuple[float, float]:
    """The CPU time of one save in the training thread, and in the background thread."""
    before = saver._thread.submit(time.thread_time).result() - peers.deriving_seconds
    foreground = start_save(saver, step)
    saver.wait()
    return foreground, saver._thread.submit(time.thread_time).result() - peers.deriving_seconds - before


def report_dcp(saver: Any, peers: Peers, folder: Path, scale: float) -> None:
    """Time the stages of a process-based dcp.async_save with plan caching.

    They run one after another in this process, because the peers cannot be played in DCP's child process.
    """

    def timed(work: Callable[..., Any], *args: Any) -> tuple[Any, float]:
        started = time.process_time() - peers.deriving_seconds
        result = work(*args)
        return result, (time.process_time() - peers.deriving_seconds - started) * scale

    def save_in_child(staged: dict[str, Any], writer: dcp.FileSystemWriter) -> bytes:
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        return pickle.dumps(dcp.save(staged, storage_writer=writer, planner=planner))

    cases = {"the first save": [1], "a later save": [1], "a later save in which a stream's state grew": [1, 2]}
    for name, stream_state in cases.items():
        saver.states["dataloader"].state_dict()["source.0.lane"][:] = stream_state
        state = saver.model.state_dict()
        for entry, owner in saver.states.items():
            values = owner.state_dict().items()
            state[entry] = {key: value if torch.is_tensor(value) else encode_value(value) for key, value in values}
        with tempfile.TemporaryDirectory(dir=folder) as target:
            writer = dcp.FileSystemWriter(target)
            staged, staging = timed(writer.stage, state)
            _, sending = timed(ForkingPickler.dumps, staged)  # moves the tensors to shared memory
            reply, in_child = timed(save_in_child, staged, writer)
            _, receiving = timed(pickle.loads, reply)
        print(
            f"dcp.async_save, {name}: {in_child:,.1f} s of CPU in its process; in the training process, "
            f"{staging:,.1f} s for the copy, {sending:,.1f} s to send it, {receiving:,.1f} s to unpickle the reply"
        )


def only_python() -> None:
    sum(range(2000))


def small_operations(tensor: torch.Tensor = torch.zeros(8)) -> None:  # noqa: B008
    """Each operation releases and reacquires the GIL, as a GPU kernel launch does."""
    for _ in range(20):
        tensor.add_(1)


def rate(work: Callable[[], None], is_over: Callable[[], bool]) -> tuple[float, float]:
    """Call `work` until `is_over`. Returns the calls per second, and the seconds that passed."""
    started, calls = time.perf_counter(), 0
    while not calls or not is_over():
        work()
        calls += 1
    seconds = time.perf_counter() - started
    return calls / seconds, seconds


def rate_during_save(saver: Any, step: int, work: Callable[[], None], limit: float) -> tuple[float, float]:
    """The rate of `work` during a background write, relative to just before and after, and the seconds measured."""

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
    """Time the loads of a resume and of an export, without reading tensor data, as the peers wrote none."""
    nothing: Any = torch.futures.Future()
    nothing.set_result(None)
    dcp.FileSystemReader.read_data = lambda *_: nothing
    weights, folder = saver.model.state_dict(), saver.last_saved
    print(f".metadata: {(folder / '.metadata').stat().st_size * scale / 1e6:,.0f} MB")
    with timing_unpickling() as times:
        saved = CheckpointReader(folder)
        saved.read(weights)
        for name, entry in saver.states.items():
            template = {key: value for key, value in entry.state_dict().items() if not isinstance(value, list)}
            saved.read(template, f"{name}.")
        print(f"a resume unpickles it {len(times)} times, in {sum(times) * scale:,.1f} s")
        times.clear()
        saved = CheckpointReader(folder)
        opening = len(times)
        saved.read({"norm.weight": saved.empty_like("norm.weight")})
        times += times[opening:] * (EXPORT_SHARDS - 1)
        print(f"an export of {EXPORT_SHARDS} shards unpickles it {len(times)} times, in {sum(times) * scale:,.1f} s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=6, help="how long to measure each rate (default: 6)")
    parser.add_argument("--dcp", action="store_true", help="also time dcp.async_save, for comparison")
    options = parser.parse_args()
    torch.set_num_threads(1)
    start_fake_group(0, RANKS)
    with tempfile.TemporaryDirectory() as folder:
        saver = build_saver(options.layers, Path(folder))
        peers, tensors = Peers(saver), len(saver.model.state_dict())
        scale = ((tensors - 3) / options.layers * LAYERS + 3) / tensors
        print(f"{options.layers} layers, times × {scale:.1f}")
        print(f"load on the machine's {os.cpu_count()} cores: {os.getloadavg()[0]:.1f}")
        gc.freeze()
        gc.disable()  # as while training
        for step, name in enumerate(("the first save", "a later save"), 1):
            foreground, background = (seconds * scale for seconds in cpu_seconds_of_save(saver, peers, step))
            print(f"{name}: {background:,.1f} s of CPU in the background, after {foreground:,.1f} s to check and copy")
        if options.dcp:
            report_dcp(saver, peers, Path(folder), scale)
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
