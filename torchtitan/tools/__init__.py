"""The work of the commands that do not train: estimate, check, eval, data and compare.

`cli/` parses their flags. `eval` is in evaluation.py, `data` in inspection.py, and the other three are in the folders
with their names. saved_model.py finds the model for `eval` and `generate`.
"""
