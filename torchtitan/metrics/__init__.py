"""Reports what happens in training.

Read `record` first: the trainer produces one `StepRecord` per step. `reporter` picks the steps to log, measures
throughput, MFU and memory, and passes all that to the `sinks`: the console, metrics.jsonl, TensorBoard and W&B.
`profiling` writes profiler traces and memory snapshots.

To log a new metric, return it from a callback's `after_step`. To log to another service, subclass `ScalarSink`,
and create it in `Outputs._open_sinks`, in `torchtitan/outputs.py`.
"""
