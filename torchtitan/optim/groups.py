"""Parameter groups and frozen weights, both selected by glob patterns over parameter names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch

from torchtitan.config.routes import ROUTE_TRAITS
from torchtitan.config.schema import Config, ParamGroupConfig
from torchtitan.errors import UserError, did_you_mean, refuse
from torchtitan.models.decoder import EMBEDDING_WEIGHT, OUTPUT_WEIGHT, Decoder
from torchtitan.optim.rules.base import UpdateRule
from torchtitan.optim.rules.registry import RULES, check_rule

# Each name that a rule can list in its `options`, and the config keys that supply it.
_OPTION_KEYS = {
    "betas": ("optimizer.beta1", "optimizer.beta2"),
    "eps": ("optimizer.eps",),
    "weight_decay": ("optimizer.weight_decay",),
    "momentum": ("optimizer.momentum",),
    "state_dtype": ("optimizer.state_dtype",),
    "implementation": ("optimizer.implementation",),
}


@dataclass(frozen=True, eq=False)
class ParamGroup:
    pattern: str | None  # None for a default group, which takes the weights that no pattern matches
    rule: UpdateRule
    options: dict[str, Any]  # "name", "lr" and the rule's options

    def lr_factor(self, model: Decoder, name: str) -> float:
        """muP's factor on this group's learning rate for one weight, or 1 without muP."""
        if name not in model.mup_scalings:
            return 1.0
        assert self.rule.mup_like is not None
        return model.mup_scalings[name].lr_factor(self.rule.mup_like)

    def scaled_options(self, lr_factor: float) -> dict[str, Any]:
        """The weight decay is scaled inversely, so that a weight decays by the same fraction in each step."""
        options = self.options | {"lr": self.options["lr"] * lr_factor}
        if "weight_decay" in options:
            options["weight_decay"] /= lr_factor
        return options


class ParamGroups:
    """A run's parameter groups. It takes the whole config, because a rule can list any dotted key as an option."""

    def __init__(self, config: Config) -> None:
        self.config = config.optimizer
        self.seed = config.debug.seed
        self.compile_backend = config.compile.optimizer_backend
        self._defaults = _make_groups(config, None)
        self._by_pattern = [group for entry in self.config.param_groups for group in _make_groups(config, entry)]
        self.all = [*self._defaults, *self._by_pattern]
        self._run_config = config

    def assign(self, model: Decoder) -> dict[str, ParamGroup]:
        """The group of each weight of a model or model part. The first pattern that matches wins."""
        matrices = model.hidden_matrices()
        by_priority = [*self._by_pattern, *self._defaults]

        def accepts(group: ParamGroup, name: str) -> bool:
            if group.rule.rule_for_the_rest and name not in matrices:
                return False
            return group.pattern is None or fnmatchcase(name, group.pattern)

        return {name: next(group for group in by_priority if accepts(group, name)) for name, _ in model.named_weights()}

    def refuse_empty(self, model: Decoder) -> None:
        """Refuses a pattern that selects nothing. Pass the whole model, since a stage may hold none of a group."""
        group_of = self.assign(model)
        used_patterns = {group.pattern for group in group_of.values()}
        patterns_with_own_rule = {entry.pattern for entry in self.config.param_groups if entry.name}
        for group in self._by_pattern:
            if group.pattern not in used_patterns:
                raise UserError(_no_match("optimizer.param_groups", str(group.pattern), list(group_of)))
            asked_for_matrix_rule = group.rule.rule_for_the_rest and group.pattern in patterns_with_own_rule
            if asked_for_matrix_rule and group not in group_of.values():
                raise UserError(
                    f"optimizer.param_groups: {group.options['name']} is for the blocks' matrices, and the pattern "
                    f"{group.pattern!r} matches none of them."
                )

    def notices(self) -> Iterator[str]:
        """Warnings about options that have no effect with the chosen rules."""
        config, optimizer = self._run_config, self.config
        # Only the bfloat16 update and the undo are compiled.
        uses_bfloat16 = "bfloat16" in (config.training.dtype, optimizer.state_dtype)
        undoes = optimizer.early_step_in_backward and ROUTE_TRAITS[optimizer.early_step_clipping].replays
        if self.compile_backend and not (uses_bfloat16 or undoes):
            yield (
                "No effect without bfloat16 weights, optimizer.state_dtype or the route exact: "
                "optimizer in compile.components."
            )
        used_options = {option for group in self.all for option in group.rule.options}
        unused_keys = [key for option, keys in _OPTION_KEYS.items() if option not in used_options for key in keys]
        if ignored := [key for key in unused_keys if config.sets(key)]:
            names = " and ".join(dict.fromkeys(group.options["name"] for group in self.all))
            yield f"No effect with {names}: {', '.join(ignored)}."

    def frozen_notices(self, model: Decoder) -> Iterator[str]:
        """Warnings about patterns, and a default rule, whose weights are all frozen. Pass the whole model."""
        group_of = self.assign(model)
        in_use = [group_of[name] for name, weight in model.named_weights() if weight.requires_grad]
        for pattern in dict.fromkeys(group.pattern for group in self._by_pattern):
            if not any(group.pattern == pattern for group in in_use):
                yield f"No effect, as its weights are all frozen: the pattern {pattern!r} in optimizer.param_groups."
        default_rule = self._defaults[0].rule
        if default_rule.rule_for_the_rest and not any(group.rule is default_rule for group in in_use):
            yield f"No effect, as none of the blocks' matrices is trained with it: optimizer.name = {self.config.name}."


def _make_groups(config: Config, entry: ParamGroupConfig | None) -> list[ParamGroup]:
    """The group for an entry of optimizer.param_groups, or the default one. `rule_for_the_rest` adds a second."""
    pattern = entry.pattern if entry else None
    overrides = entry.model_dump(exclude_none=True, exclude={"pattern"}) if entry else {}
    names = [overrides.pop("name", config.optimizer.name)]
    if rest := RULES[names[0]].rule_for_the_rest:
        names.append(rest)
    groups = [ParamGroup(pattern, RULES[name], _group_options(config, name, overrides)) for name in names]
    for name, group in zip(names, groups, strict=True):
        if not RULES.is_built_in(name):
            check_rule(group.rule, group.options)
        if config.model.base_dim and group.rule.mup_like not in ("AdamW", "Muon"):
            remedy = "Use AdamW or Muon" if RULES.is_built_in(name) else 'Set its mup_like to "AdamW" or "Muon"'
            raise UserError(f"model.base_dim turns muP on, which has no learning rate factors for {name}. {remedy}.")
    return groups


def _group_options(config: Config, name: str, overrides: dict[str, Any]) -> dict[str, Any]:
    options = {"name": name, "lr": config.optimizer.lr}
    for option in RULES[name].options:
        if option not in _OPTION_KEYS and "." not in option:
            raise UserError(f"{name}'s options must be {', '.join(_OPTION_KEYS)} or dotted keys, not {option!r}.")
        values = tuple(config.value_of(key) for key in _OPTION_KEYS.get(option, (option,)))
        options[option] = values if len(values) > 1 else values[0]
    if "state_dtype" in options:
        options["state_dtype"] = getattr(torch, config.optimizer.state_dtype or config.training.dtype)
    refuse(f"optimizer.param_groups sets {key}, which {name} does not read." for key in overrides if key not in options)
    return options | overrides


def freeze(model: Decoder, patterns: Sequence[str]) -> None:
    """Applies model.frozen to the whole model. A tied weight is matched under the embedding's name."""
    weights = dict(model.named_weights())
    for pattern in patterns:
        matches_only_head = fnmatchcase(OUTPUT_WEIGHT, pattern) and not fnmatchcase(EMBEDDING_WEIGHT, pattern)
        if model.shape.tie_embeddings and matches_only_head:
            raise UserError(f"model.frozen: {pattern!r} names the head, which is tied. Freeze {EMBEDDING_WEIGHT}.")
        matches = [weight for name, weight in weights.items() if fnmatchcase(name, pattern)]
        if not matches:
            raise UserError(_no_match("model.frozen", pattern, list(weights)))
        for weight in matches:
            weight.requires_grad_(False)


def _no_match(key: str, pattern: str, names: list[str]) -> str:
    return (
        f"{key}: no parameter is left for the pattern {pattern!r}. A pattern is a glob over whole names, such as "
        f"{names[1]}.{did_you_mean(pattern, names)}"
    )
