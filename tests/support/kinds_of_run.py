"""One tiny run of each kind, in keys that earlier releases have too, to compare two versions of the code."""

import json

from tests.support import chat, tokenizers

TINY = {
    "model.dim": 32,
    "model.n_layers": 2,
    "model.n_heads": 4,
    "model.n_kv_heads": 2,
    "model.ffn_hidden_dim": 48,
    "training.seq_len": 48,
    "training.global_batch_size": 8,
    "training.local_batch_size": 8,
    "training.max_norm": 0.8,
    "training.mixed_precision_param": "float32",
    "optimizer.lr": 3e-3,
    "lr_scheduler.warmup_steps": 2,
    "metrics.log_freq": 1,
    "checkpoint.enable": True,
    "debug.deterministic": True,
}
EXPERTS = {"model.name": "qwen3_moe", "model.n_experts": 4, "model.n_active_experts": 2, "model.expert_hidden_dim": 16}


def write_runs(folder):
    """Writes the data into the folder, and returns each run's settings by name."""
    words = tokenizers.TEXT[:20_000].split()
    for shard in range(4):
        documents = (" ".join(words[start : start + 30]) for start in range(shard * 30, len(words), 120))
        (folder / f"text-{shard}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    text = TINY | {"training.dataset_path": f"{folder}/text-*.jsonl"}
    conversations = {
        "training.dataset_path": str(chat.write_rows(folder / "chat.jsonl", chat.conversations(200))),
        "model.tokenizer_path": str(chat.write_tokenizer(folder / "tokenizer", "chatml")),
        "training.seq_len": 96,
    }
    return {
        "dense": text | {"optimizer.early_step_in_backward": True},
        "sparse": text | EXPERTS,
        "muon": text | {"optimizer.name": "Muon"},
        "chat": TINY | conversations,
        "streamed": text | {"training.dataset": "hf:json", "training.stream_lanes": 4},
    }
