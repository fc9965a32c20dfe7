"""`torchtitan compare`: reads the metrics of several runs, and ranks, tabulates and plots them. Imports no torch.

Read `runs` first. `steps` compares runs step by step, `ranking` by their final metric, and `labels` by their configs.
`plot` draws them.
"""
