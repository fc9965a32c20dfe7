"""The optimizer container, its schedulers and gradient clipping."""
