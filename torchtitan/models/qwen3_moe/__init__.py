"""Qwen3-MoE: Qwen3 with experts in some or all layers."""
