"""Models, which know nothing of parallelism."""
