"""Qwen3: Llama with a norm on each head of the queries and keys."""
