"""The models and batches that speed is measured on, as configuration keys."""

from typing import Any

CPU: dict[str, Any] = {
    "model.dim": 512,
    "model.n_layers": 8,
    "model.n_heads": 8,
    "model.n_kv_heads": 4,
    "model.ffn_hidden_dim": 1536,
    "model.vocab_size": 32_000,
    "training.local_batch_size": 4,
    "training.seq_len": 512,
    "training.steps": 10,
}
# With as many active parameters.
EXPERTS: dict[str, Any] = CPU | {
    "model.name": "qwen3_moe",
    "model.head_dim": 64,
    "model.n_experts": 16,
    "model.n_active_experts": 4,
    "model.expert_hidden_dim": 384,
    "model.ffn_hidden_dim": 384,
}
# The same experts with a shared one, and latent attention whose heads have DeepSeek-V3's proportions.
DEEPSEEK: dict[str, Any] = {key: value for key, value in EXPERTS.items() if key != "model.head_dim"} | {
    "model.name": "deepseek_v3",
    "model.n_kv_heads": 8,
    "model.dense_layers": [],
    "model.n_shared_experts": 1,
    "model.q_lora_rank": 192,
    "model.kv_lora_rank": 128,
    "model.qk_nope_head_dim": 64,
    "model.qk_rope_head_dim": 32,
    "model.v_head_dim": 64,
}
# Llama 3.2 1B's shape, untied.
GPU: dict[str, Any] = {
    "model.dim": 2048,
    "model.n_layers": 16,
    "model.n_heads": 32,
    "model.n_kv_heads": 8,
    "model.ffn_hidden_dim": 8192,
    "model.vocab_size": 128_256,
    "training.local_batch_size": 2,
    "training.seq_len": 4096,
    "training.steps": 20,
    "compile.enable": True,
}
# 155M parameters and few tokens, so that gradients, and not activations, set the peak.
LARGE_GRADIENTS: dict[str, Any] = {
    "model.dim": 1024,
    "model.n_layers": 12,
    "model.n_heads": 16,
    "model.n_kv_heads": 16,
    "model.ffn_hidden_dim": 2816,
    "model.vocab_size": 512,
    "training.local_batch_size": 1,
    "training.seq_len": 128,
    "training.steps": 10,
}
EARLY_8B: dict[str, Any] = {
    "model.flavor": "8B",
    "model.vocab_size": 128_256,
    "training.local_batch_size": 1,
    "training.seq_len": 8192,
    "training.loss_chunk_tokens": 2048,
    "training.steps": 5,
    "activation_checkpoint.mode": "full",
    "optimizer.early_step_in_backward": True,
    "compile.enable": True,
}
# So small that anything the trainer piles up, step by step, would show.
TINY: dict[str, Any] = {"model.dim": 64, "model.n_layers": 2, "model.n_heads": 4, "training.seq_len": 32}
# Each with the number of GPUs that it is written for.
SHIPPED_GPU_CONFIGS = {
    "llama3_1b_1gpu": 1,
    "llama3_1b": 8,
    "llama3_8b_1gpu": 1,
    "llama3_8b": 8,
    "llama3_70b": 64,
    "llama3_405b": 512,
    "qwen3_30b_a3b": 16,
    "deepseek_v3_16b_a3b": 8,
}
