"""Turns datasets into batches of tokens, in an order that does not depend on the parallel layout.

A *sample* is one training sequence of seq_len + 1 tokens, and a *source* is one dataset of the training mix.

    catalog.py         finds the configured datasets; `register_dataset` adds one
    preparation.py     opens them as sources and validation data
    account.py         logs what is taken from each, and what is left out
    reading_rules.py   versions how files become tokens; earlier_rules.py keeps a resumed run on its version
    files/             finds the user's files, locally or in a bucket, and reads documents and conversations from them
    tokens/            token files, and the cache of tokenized text
    chat/              renders conversations and packs them into samples
    streaming/         datasets that are read and tokenized during training, by a fixed number of readers (*lanes*)
    sources.py         the interface of a source, and the source for data on disk
    order.py           the shuffle, and the pattern in which sources are interleaved
    mix_history.py     which source supplies which sample, through every change of the mix
    batch_schedule.py  the global batch size and the token count at every step
    loader.py          serves each step's batch, and saves and restores the data position
    read_ahead.py      reads upcoming samples from a bucket, on threads
    batches.py         collation, validation batches and worker processes

Read loader.py first. A new file format goes in files/, and a new way to produce samples is a subclass of `Source`.
"""
