"""Transformers' Llama in a plain loop, with fused AdamW and clipping: waits for a line, steps, and prints."""

import json
import resource
import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

workload, mode = json.loads(sys.argv[1]), sys.argv[2]
on_gpu = torch.cuda.is_available()
device = "cuda" if on_gpu else "cpu"
config = LlamaConfig(
    hidden_size=workload["model.dim"],
    num_hidden_layers=workload["model.n_layers"],
    num_attention_heads=workload["model.n_heads"],
    num_key_value_heads=workload["model.n_kv_heads"],
    intermediate_size=workload["model.ffn_hidden_dim"],
    vocab_size=workload["model.vocab_size"],
    max_position_embeddings=workload["training.seq_len"],
    tie_word_embeddings=False,
    use_cache=False,
    attn_implementation="sdpa",
)
with torch.device(device):
    model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=8e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
forward = torch.compile(model) if mode == "compiled" else model

for _ in sys.stdin:
    started = time.perf_counter()
    shape = (workload["training.local_batch_size"], workload["training.seq_len"])
    tokens = torch.randint(config.vocab_size, shape, device=device)
    with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
        loss = forward(input_ids=tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    speed = tokens.numel() / (time.perf_counter() - started)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if on_gpu else resident
    print(json.dumps({"tokens_per_second": speed, "peak_memory_gib": peak / 2**30}), flush=True)
