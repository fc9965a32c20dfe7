"""Predicts a run from its configuration, by arithmetic. Imports no torch."""
