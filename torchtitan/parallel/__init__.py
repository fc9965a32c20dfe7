"""Applies parallelism to a model from the outside, and runs a step's forward and backward.

Read `executor.py` first: an executor runs the model, and reports each gradient once it is final. A *model part* is the
`Decoder` of one pipeline stage, or the whole model without a pipeline. `build.py` applies the modules in this order:

    stages.py, pipeline.py    split the model into stages, and run them on PyTorch's pipeline schedules
    experts.py                expert parallelism
    tensor.py                 tensor, sequence and loss parallelism
    compile.py                activation checkpointing and torch.compile, block by block
    fsdp.py                   FSDP2, HSDP, replication and CPU offload

`context.py` (context parallelism) changes only positions and attention, and `float8.py` converts the whole model before
it is split. A new kind of parallelism is an `apply_*` function that `build.py` calls. A model's own tensor-parallel
plan belongs to the model.
"""
