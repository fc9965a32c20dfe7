"""Transformers' model in a plain loop, with fused AdamW and clipping: waits for a line, steps, and prints."""

import json
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

workload, mode = json.loads(sys.argv[1]), sys.argv[2]
on_gpu = torch.cuda.is_available()
device = "cuda" if on_gpu else "cpu"
family = {"model_type": "llama"}
if "model.n_experts" in workload:
    family = {
        "model_type": workload["model.name"],
        "num_local_experts": workload["model.n_experts"],
        "num_experts_per_tok": workload["model.n_active_experts"],
        "moe_intermediate_size": workload["model.expert_hidden_dim"],
        "norm_topk_prob": True,
        "experts_implementation": workload["experts_implementation"],
    }
if family["model_type"] == "deepseek_v3":
    same_keys = "q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim n_shared_experts"
    family |= {key: workload[f"model.{key}"] for key in same_keys.split()}
    family |= {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
config = AutoConfig.for_model(
    **family,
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
    model = AutoModelForCausalLM.from_config(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=8e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
forward = torch.compile(model) if mode == "compiled" else model
rows = workload["training.local_batch_size"]


def random_batches() -> Iterator[dict[str, torch.Tensor]]:
    while True:
        tokens = torch.randint(config.vocab_size, (rows, workload["training.seq_len"]), device=device)
        yield {"input_ids": tokens, "labels": tokens}


def chat_batches() -> Iterator[dict[str, torch.Tensor]]:
    """Prompts and completions as bytes, padded to the longest. The file's last batch comes first, as the warm-up."""
    lines = Path(workload["training.dataset_path"]).read_text().splitlines()
    for start in range(-rows, len(lines), rows):
        columns: dict[str, list[torch.Tensor]] = {"input_ids": [], "labels": [], "attention_mask": []}
        for row in map(json.loads, lines[start:][:rows]):
            prompt, answer = [256, *row["prompt"].encode()], [*row["completion"].encode(), 257]
            values = prompt + answer, [-100] * len(prompt) + answer, [1] * len(prompt + answer)
            for column, value in zip(columns.values(), values, strict=True):
                column.append(torch.tensor(value, device=device))
        yield {name: pad_sequence(column, True, -100 if name == "labels" else 0) for name, column in columns.items()}


batches = chat_batches() if mode == "chat" else random_batches()
for _ in sys.stdin:
    started = time.perf_counter()
    batch = next(batches)
    with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
        loss = forward(**batch).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    positions = batch["input_ids"].numel()
    speed = positions / (time.perf_counter() - started)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if on_gpu else resident
    figures = {"tokens_per_second": speed, "peak_memory_gib": peak / 2**30}
    if mode == "chat":
        trained, padding = (batch["labels"] >= 0).sum().item(), (batch["attention_mask"] == 0).sum().item()
        figures |= {"positions": positions, "trained": trained, "padding": padding}
    print(json.dumps(figures), flush=True)
