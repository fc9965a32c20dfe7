"""One rank of a test job: the real entry point, with observers attached to the trainer that it builds."""

import os
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch._dynamo  # imported once by the fork server, and not by every rank
from torch.distributed.tensor import DTensor

from torchtitan import build, train


@dataclass(frozen=True)
class Spike:
    """Multiplies a weight's gradient in one step, from a row on: the last rows lie on one rank only."""

    step: int
    name: str
    factor: float
    first_row: int = 0


def run_rank(environment, flags, folder, spikes, prepare):
    os.environ.update(environment)
    rank = environment["RANK"]
    with (folder / f"output-{rank}.txt").open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    torch.set_num_threads(1)
    real_build = build.build_trainer

    @contextmanager
    def observed_build(config):
        with real_build(config) as trainer:
            seen = _observe(trainer, spikes)
            yield trainer
            seen["weights"] = _pieces(trainer, lambda weight: weight.parameter)
            for key in ("exp_avg", "exp_avg_sq", "step"):
                seen[key] = _pieces(trainer, lambda weight, key=key: weight.state[key])
            torch.save(seen, folder / f"seen-{rank}.pt")

    build.build_trainer = observed_build
    if prepare:
        prepare()
    sys.exit(train.main(flags))


def _indices(tensor):
    """The whole tensor's indices that this rank holds, for each dimension."""
    indices = [torch.arange(size) for size in tensor.shape]
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        for axis, placement in reversed(list(enumerate(tensor.placements))):
            if hasattr(placement, "dim"):
                chunks = [*indices[placement.dim].chunk(mesh.size(axis)), *[torch.arange(0)] * mesh.size(axis)]
                indices[placement.dim] = chunks[mesh.get_local_rank(axis)]
    return indices


def _local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _piece(name, tensor):
    return name, tuple(tensor.shape), _indices(tensor), _local(tensor).to("cpu", copy=True)


def _pieces(trainer, tensor_of):
    return [_piece(weight.name, tensor_of(weight)) for weight in trainer.optimizers.weights.values()]


def _observe(trainer, spikes):
    seen = {"batches": [], "gradients": [], "records": [], "data_rank": trainer.world.data_rank}
    seen["initial"] = _pieces(trainer, lambda weight: weight.parameter)
    forward_backward, next_batch, report = (
        trainer.executor.forward_backward,
        trainer.loader.next_batch,
        trainer.reporter.step,
    )
    passes = 0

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
    return seen
