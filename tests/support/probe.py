"""One rank of a test job: the real entry point, with observers attached to the trainer that it builds.

The product is imported late: the fork server has it already, and pytest's own process may not need it.
"""

import copyreg
import os
import pickle
import runpy
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Spike:
    """Multiplies a weight's gradient in one step, from a row on: the last rows lie on one rank only."""

    step: int
    name: str
    factor: float
    first_row: int = 0


def _enter(environment, output, errors):
    """Turns a child of the fork server into the process that the test asked for."""
    from torchtitan.metrics import reporter

    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in ((1, output), (2, errors)):
        with path.open("a") as file:
            os.dup2(file.fileno(), descriptor)
    torch.set_num_threads(1)
    # The full measurement would take a quarter of a short job's time.
    reporter._MAX_MATMUL_SIZE, reporter._WARMUP_SECONDS = 128, 0.002


def run_command(environment, arguments, folder, cwd):
    _enter(environment, folder / "stdout", folder / "stderr")
    os.chdir(cwd)
    sys.path.insert(0, str(cwd))
    sys.argv[1:] = arguments
    runpy.run_module("torchtitan", run_name="__main__")


def run_function(environment, function, arguments, folder):
    _enter(environment, folder / "output", folder / "output")
    (folder / "result").write_bytes(pickle.dumps(function(*arguments)))


def run_rank(environment, legs, folder, spikes, prepare):
    """`legs` holds the flags of each start. Later ones resume in the same processes, and are seen as the same run."""
    from torchtitan import build, train

    rank = environment["RANK"]
    output = folder / f"output-{rank}.txt"
    _enter(environment, output, output)
    real_build, seen = build.build_trainer, {"batches": [], "gradients": [], "records": []}

    @contextmanager
    def observed_build(config):
        with real_build(config) as trainer:
            _observe(trainer, spikes, seen)
            yield trainer
            last = {"weights": _pieces(trainer, lambda weight: weight.parameter)}
            for weight in trainer.optimizers.weights.values():
                for key, tensor in weight.state.items():
                    last.setdefault(key, []).append(_piece(weight.name, tensor))
            _save(seen | last, folder / f"seen-{rank}.pickle")

    build.build_trainer = observed_build
    if prepare:
        prepare()
    with _one_process_group(folder) if len(legs) > 1 else nullcontext():
        status = next(filter(None, map(train.main, legs)), 0)
    sys.exit(status)


def _one_process_group(folder):
    from torchtitan.config.schema import CommConfig
    from torchtitan.distributed.ranks import Ranks
    from torchtitan.distributed.startup import process_group

    return process_group(Ranks.from_environment(), CommConfig(), folder)


def _save(seen, path):
    """Several times faster than torch.save, for so many small tensors."""
    with path.open("wb") as file:
        pickler = pickle.Pickler(file)
        pickler.dispatch_table = copyreg.dispatch_table | {torch.Tensor: _as_array}
        pickler.dump(seen)


def _as_array(tensor):
    array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
    return _from_array, (array, tensor.dtype)


def _from_array(array, dtype):
    return torch.from_numpy(array).to(dtype)


def _is_distributed(tensor):
    return isinstance(tensor, torch.distributed.tensor.DTensor)


def _indices(tensor):
    """The whole tensor's indices that this rank holds, for each dimension."""
    indices = [torch.arange(size) for size in tensor.shape]
    if _is_distributed(tensor):
        mesh = tensor.device_mesh
        for axis, placement in reversed(list(enumerate(tensor.placements))):
            if hasattr(placement, "dim"):
                chunks = [*indices[placement.dim].chunk(mesh.size(axis)), *[torch.arange(0)] * mesh.size(axis)]
                indices[placement.dim] = chunks[mesh.get_local_rank(axis)]
    return indices


def _local(tensor):
    return (tensor.to_local() if _is_distributed(tensor) else tensor).detach()


def _piece(name, tensor):
    return name, tuple(tensor.shape), _indices(tensor), _local(tensor).to("cpu", copy=True)


def _pieces(trainer, tensor_of):
    return [_piece(weight.name, tensor_of(weight)) for weight in trainer.optimizers.weights.values()]


def _observe(trainer, spikes, seen):
    seen["data_rank"] = trainer.world.data_rank
    seen.setdefault("initial", _pieces(trainer, lambda weight: weight.parameter))
    forward_backward, next_batch, report = (
        trainer.executor.forward_backward,
        trainer.loader.next_batch,
        trainer.reporter.step,
    )
    passes = len(seen["records"])

    def observed_batch():
        batch = next_batch()
        seen["batches"].append((batch.inputs.cpu(), batch.labels.cpu()))
        return batch

    def observed_pass(batch, on_final):
        nonlocal passes
        passes += 1

        def on_gradient(parameter):
            name = trainer.optimizers.weights[parameter].name
            if (spikes or passes == 1) and trainer.world.device.type == "cuda" and not parameter.is_cuda:
                torch.cuda.current_stream().synchronize()  # an offloaded gradient may still be on its way
            for spike in spikes:
                if (spike.step, spike.name) == (trainer.state.step + 1, name):
                    _local(parameter.grad)[_indices(parameter)[0] >= spike.first_row] *= spike.factor
            if passes == 1:
                seen["gradients"].append(_piece(name, parameter.grad))
            on_final(parameter)

        return forward_backward(batch, on_gradient)

    def observed_report(record, *args, **kwargs):
        seen["records"].append(record)
        report(record, *args, **kwargs)

    trainer.executor.forward_backward, trainer.loader.next_batch = observed_pass, observed_batch
    trainer.reporter.step = observed_report
