"""Datasets that are downloaded and tokenized during training, through the `datasets` library.

Read stream.py first: it defines the order of a stream's samples and their resumable position. hub_dataset.py finds a
dataset's files and reads its rows, with retries. text_column.py reduces the library's tables to the text field, and is
the only module that uses the library's internals.
"""
