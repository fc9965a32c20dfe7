"""Conversations: the chat template, the cached examples, and their packing into rows."""
