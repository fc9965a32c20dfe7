"""The work of the commands that do not train: estimate, check, eval, data and compare."""
