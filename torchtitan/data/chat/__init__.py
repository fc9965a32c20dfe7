"""Fine-tuning on conversations.

    template.py    a chat template with its tokenizer; read it first
    tool_calls.py  gives tools and calls the form that the template needs
    examples.py    a conversation -> rendered examples, with the text to train on (turns.py finds an answer)
    coverage.py    checks that the rendered text has everything that the conversation had
    rendering.py   Jinja, and the escaping of special tokens
    packing.py     packs the cached examples into sequences

A new dataset format goes in `files/rows.py` or `files/messages.py` instead, which normalize every format to one
`Conversation` type before it gets here.
"""
