"""The oracle: a plain single-process PyTorch loop that shares no code with the product."""

import fnmatch
import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F


def rope_angles(length, head_dim, theta, scaling):
    frequencies = []
    for pair in range(head_dim // 2):
        frequency = theta ** (-2 * pair / head_dim)
        wavelength = 2 * math.pi / frequency
        if wavelength > 8192:
            frequency /= scaling
        elif wavelength >= 2048:
            blend = (8192 / wavelength - 1) / 3
            frequency *= blend + (1 - blend) / scaling
        frequencies.append(frequency)
    return torch.outer(torch.arange(length).float(), torch.tensor(frequencies))


class Experts:
    """Runs every expert on every token, and keeps the chosen ones' outputs."""

    def __init__(self, values):
        self.k = values["model.n_active_experts"]
        self.coefficients = values.get("model.balance_loss", 0.01), values.get("model.router_z_loss", 0)
        self.previous_counts, self.smallest_margin, self.metrics = {}, math.inf, []

    def start_step(self, is_token):
        self.is_token, self.counts, self.terms = is_token, {}, []

    def __call__(self, x, weights, at):
        logits = x @ weights[f"{at}.moe.router.weight"].T
        probabilities, ranked = logits.softmax(-1), logits.detach().sort(descending=True).values
        is_chosen = logits >= ranked[..., self.k - 1, None]
        margins = ranked[..., self.k - 1] - ranked[..., self.k]
        self.smallest_margin = min(self.smallest_margin, margins[self.is_token].min().item())
        self.counts[at] = is_chosen[self.is_token].sum(0).double()
        previous = self.previous_counts.get(at, torch.ones(logits.shape[-1]))
        balance = len(previous) * (previous / previous.sum() * probabilities[self.is_token].mean(0)).sum()
        self.terms.append((balance, logits[self.is_token].logsumexp(-1).pow(2).mean()))
        gates = probabilities * is_chosen / (probabilities * is_chosen).sum(-1, keepdim=True)
        experts = zip(*(weights[f"{at}.moe.experts.w{n}"] for n in "123"), gates.unbind(-1), strict=True)
        return sum((F.silu(x @ w1.T) * (x @ w3.T)) @ w2.T * gate[..., None] for w1, w2, w3, gate in experts)

    def loss(self):
        return sum(self.coefficients[0] * balance + self.coefficients[1] * z for balance, z in self.terms)

    def end_step(self, applied):
        balance, z = (sum(each).item() / len(each) for each in zip(*self.terms, strict=True))
        imbalance = max((counts.max() / counts.mean()).item() for counts in self.counts.values())
        idle = sum((counts == 0).sum().item() for counts in self.counts.values())
        self.metrics.append({"balance_loss": balance, "router_z_loss": z, "expert_imbalance": imbalance, "idle": idle})
        if applied:
            self.previous_counts = self.counts


def llama_logits(
    weights, tokens, n_heads, theta=500_000.0, scaling=8.0, eps=1e-5, end_token=None, block_outputs=None, experts=None
):
    def norm(x, name):
        return x * (x.pow(2).mean(-1, keepdim=True) + eps).rsqrt() * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def turn(x):
        even, odd = x[..., 0::2], x[..., 1::2]
        pairs = [even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()]
        return torch.stack(pairs, -1).flatten(-2)

    x = weights["tok_embeddings.weight"][tokens]
    rows, length, dim = x.shape
    size = dim // n_heads
    angles = rope_angles(length, size, theta, scaling)
    hidden = torch.ones(rows, 1, length, length).triu(1).bool()
    if end_token is not None:
        for row, end in (tokens == end_token).nonzero().tolist():
            hidden[row, :, end + 1 :, : end + 1] = True
    layer = 0
    while f"layers.{layer}.ffn_norm.weight" in weights:
        at = f"layers.{layer}"
        normed = norm(x, f"{at}.attention_norm")
        q, k, v = (linear(normed, f"{at}.attention.w{p}").view(rows, length, -1, size).transpose(1, 2) for p in "qkv")
        if f"{at}.attention.q_norm.weight" in weights:
            q, k = norm(q, f"{at}.attention.q_norm"), norm(k, f"{at}.attention.k_norm")
        k, v = (tensor.repeat_interleave(n_heads // tensor.shape[1], 1) for tensor in (k, v))
        scores = (turn(q) @ turn(k).transpose(2, 3) / size**0.5).masked_fill(hidden, -math.inf)
        x = x + linear((scores.softmax(-1) @ v).transpose(1, 2).reshape(x.shape), f"{at}.attention.wo")
        normed = norm(x, f"{at}.ffn_norm")
        if f"{at}.moe.router.weight" in weights:
            x = x + experts(normed, weights, at)
        else:
            gated = F.silu(linear(normed, f"{at}.feed_forward.w1")) * linear(normed, f"{at}.feed_forward.w3")
            x = x + linear(gated, f"{at}.feed_forward.w2")
        layer += 1
        if block_outputs is not None:
            block_outputs.append(x)
    return linear(norm(x, "norm"), "output" if "output.weight" in weights else "tok_embeddings")


@dataclass
class Training:
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    gradients: dict = field(default_factory=dict)  # of the first step, before clipping
    weights: dict = field(default_factory=dict)  # after the last
    experts: Experts | None = None


def train(initial, batches, values, spikes=(), end_token=None, clip=None, frozen=(), make_optimizer=None):
    """`values` holds the settings by their dotted keys. `clip(named gradients)` replaces norm clipping."""
    weights = {name: weight.clone().float().requires_grad_(name not in frozen) for name, weight in initial.items()}
    groups = []
    for name, weight in weights.items():
        own = [group for group in values.get("optimizer.param_groups", []) if fnmatch.fnmatch(name, group["pattern"])]
        groups.append({"params": [weight], "weight_name": name, **(own[0] if own else {})})
    kind = make_optimizer or getattr(torch.optim, values.get("optimizer.name", "AdamW"))
    betas = values.get("optimizer.beta1", 0.9), values.get("optimizer.beta2", 0.95)
    eps, decay = values.get("optimizer.eps", 1e-8), values.get("optimizer.weight_decay", 0.1)
    optimizer = kind(groups, lr=values["optimizer.lr"], betas=betas, eps=eps, weight_decay=decay, foreach=False)
    names = {"model.rope_theta": "theta", "model.rope_scaling": "scaling", "model.norm_eps": "eps"}
    constants = {name: values[key] for key, name in names.items() if key in values}
    steps, warmup = values["training.steps"], values["lr_scheduler.warmup_steps"]
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: (done + 1) / warmup if done < warmup else (steps - done) / max(1, steps - warmup)
    )
    experts = Experts(values) if "model.n_experts" in values else None
    result = Training(experts=experts)
    for step, (inputs, labels) in enumerate(batches, 1):
        optimizer.zero_grad()
        if experts:
            experts.start_step(torch.ones_like(inputs, dtype=torch.bool))
        logits = llama_logits(
            weights, inputs, values["model.n_heads"], end_token=end_token, experts=experts, **constants
        )
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        (loss + experts.loss() if experts else loss).backward()
        for spike in spikes:
            if spike.step == step:
                weights[spike.name].grad[spike.first_row :] *= spike.factor
        gradients = {name: weight.grad for name, weight in weights.items() if name not in frozen}
        if step == 1:
            result.gradients = {name: gradient.clone() for name, gradient in gradients.items()}
        flat = torch.cat([gradient.flatten() for gradient in gradients.values()]).double()
        norm = torch.linalg.vector_norm(flat, values.get("training.norm_type", 2))
        if clip:
            for name in clip(gradients):
                weights[name].grad = None
        elif not norm.isfinite():
            optimizer.zero_grad()
        elif values["training.max_norm"]:
            torch.nn.utils.clip_grads_with_norm_(weights.values(), values["training.max_norm"], norm.float())
        optimizer.step()
        scheduler.step()
        if experts:
            experts.end_step(applied=norm.isfinite())
        result.losses.append(loss.item())
        result.norms.append(norm.item())
    result.weights = {name: weight.detach() for name, weight in weights.items()}
    return result
