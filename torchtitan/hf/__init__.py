"""Hugging Face model folders: import, export, and the base model's files."""
