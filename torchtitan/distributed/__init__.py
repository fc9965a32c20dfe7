"""Processes, devices and process groups. How a model is sharded over them is in `torchtitan.parallel`.

Read `world` first. In the order in which a job uses them:

- `launcher` starts one process per rank, and `ranks` reads a process's rank from its environment.
- `startup` checks the machines and initializes the default process group.
- `world` builds the device meshes, and has the collectives on tensors.
- `host` has the collectives on Python objects. Use it to run something on rank 0, or to share an error with all ranks.
- `device` has the main differences between a CPU and a GPU. For another accelerator, also search for "cuda".
- `shards` locates a rank's shard in a DTensor.
- `signals` and `failures` end a job cleanly: on request, when a peer is lost, or when memory runs out.

`launcher`, `ranks`, `signals` and `failures` import no torch, because commands load them before they parse their flags.
"""
