"""Helpers that every layer uses. Nothing here imports torch.

- `log`: the logger, and printing users' text safely.
- `files`: reading files, writing them atomically, and locking folders.
- `remote`: objects in a bucket, or at any other fsspec URL.
- `hub`: downloads from the Hugging Face Hub.
- `plugins`: importing the user's module, and the `Registry` behind every `register_*` function.
- `store`: sharing results between ranks through the rendezvous store.
- `threads`: a thread pool for calls that may stall.
"""
