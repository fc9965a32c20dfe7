"""Every call into a private or version-dependent part of torch. When a new torch release breaks something, look here.

Each module covers one area of torch: `process_groups`, `fsdp`, `pipelining`, `compiler`, `checkpoint`, and `tracing`
for fake tensors and dispatch modes. To patch torch, use `settings.override`, which is undone when the trainer exits.
"""
