"""Saving and resuming. A checkpoint is a PyTorch distributed checkpoint (DCP) plus a manifest with checksums.

Read `saver.py` first, and then `start.py`.

    saving     saver.py takes a snapshot, writer.py writes it in DCP's format, and the manifest commits it
    resuming   start.py chooses a checkpoint, verification.py checks its files, compatibility.py checks it against the
               config, and restore.py loads it; assets.py takes the tokenizer and the chat template from it; missing.py
               initializes weights that it lacks
    rollbacks  one_time_keys.py recognizes a request that has been applied; archiving.py archives the abandoned
               checkpoints; rollbacks.py has the record of an automatic rollback
    shared     manifest.py lists the files and their checksums; state.py and nested_state.py map state dicts to DCP's
               tensors and back
    storage    storage.py has the interfaces that read, write, commit and archive the files; local_storage.py
               implements them for a folder, and bucket_files.py, bucket_storage.py and lease.py for a URL

To checkpoint new state, give a callback a `state_dict`. To forbid or log a config change at a resume, edit
`compatibility.py`. To store checkpoints somewhere else, implement the two interfaces in `storage.py`.
"""
