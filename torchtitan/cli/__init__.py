"""One module for each `torchtitan` command, with a `main(arguments)`. `train` is in `torchtitan/train.py`.

To add a command, write its module and list it in `COMMANDS`, in `torchtitan/__main__.py`.
"""
