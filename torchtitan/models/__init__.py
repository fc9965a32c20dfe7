"""Decoder-only transformers and their loss. The models know nothing of parallelism: `parallel/` applies it to them.

Read `decoder.py` first, which has what all models share, and then `transformer.py`, which is Llama from top to bottom.

    to change                                         edit
    a dense block, its initialization or its TP plan  transformer.py
    a mixture-of-experts block, or its router         moe.py, experts.py
    latent attention, or sigmoid routing              deepseek.py
    a family's sizes, flavors or Hugging Face format  families/NAME.py
    a size that every model has                       shape.py, and `ModelConfig` in config/schema.py
    how muP classes the weights                       mup.py
    the output projection                             head.py, and head_checks.py for a plug-in's head
    the loss of a token                               objective.py

`families/`, `registry.py`, `shape.py` and `hugging_face.py` import no torch, so that a config is checked quickly.
"""
