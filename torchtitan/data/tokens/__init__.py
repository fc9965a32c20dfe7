"""Turns a source into a `Corpus`: tokens on disk that can be read at any position.

Token files (formats.py) are read in place. Everything else is converted by an encoder (encoders.py) and written to the
token cache (cache.py). Both give the shards that corpus.py concatenates.

Read loading.py first. Another framework's token format goes in `formats._read_header`, and a new kind of row needs an
`Encoder`.
"""
