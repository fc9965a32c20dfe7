"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""
