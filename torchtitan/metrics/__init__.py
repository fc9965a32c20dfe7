"""The step record and the places it goes."""
