"""The optimizer container, its update rules and schedules, and gradient clipping."""
