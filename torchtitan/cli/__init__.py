"""One module for each `torchtitan` command, with a `main(arguments)`."""
