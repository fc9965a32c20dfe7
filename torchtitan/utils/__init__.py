"""Plumbing that every layer uses: files, the log, the hub and plug-ins."""
