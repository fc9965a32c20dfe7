"""Finds data files and reads documents from them.

    discovery.py      which files a dataset path selects
    producers.py      what the tools that write token files leave beside them
    bucket.py         token files at a URL, behind the methods of a local path
    decompression.py  a file -> bytes or text
    parsers.py        JSON, CSV, Parquet and Arrow (arrow_rows.py) -> rows
    rows.py           a row -> text, token ids or a conversation (conversations.py, messages.py, values.py)
    documents.py      runs the three steps above, reports or skips bad rows, and counts remarks (remarks.py)

Read documents.py first. A new file format goes in `discovery.FORMATS` and `parsers.parse_file`, and a new row schema in
`rows.STANDARD_SCHEMAS`.
"""
