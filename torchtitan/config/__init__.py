"""The configuration: its schema, how it is read, and what is refused. Imports no torch."""
