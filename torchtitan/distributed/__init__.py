"""Devices, processes and the groups they form."""
