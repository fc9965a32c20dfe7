"""Fine-tuning on conversations.

template.py renders a conversation with a chat template and works out which tokens are trained on; read it first.
packing.py packs the cached examples into sequences. A new dataset format goes in `files/conversations.py` instead,
which normalizes every format before it gets here.
"""
