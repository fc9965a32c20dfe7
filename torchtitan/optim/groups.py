"""Which weights train, and with which rule and options, by globs over their names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch

from torchtitan.config.schema import Config, ParamGroupConfig
from torchtitan.errors import UserError, did_you_mean, refuse
from torchtitan.models.decoder import EMBEDDING_WEIGHT, OUTPUT_WEIGHT, Decoder
from torchtitan.optim.rules.base import UpdateRule
from torchtitan.optim.rules.registry import BUILT_IN, RULES
from torchtitan.optim.rules.trial import try_rule

# The keys of [optimizer] behind each option that a rule can ask for.
_OPTION_KEYS = {
    "betas": ("beta1", "beta2"),
    **{name: (name,) for name in ("eps", "weight_decay", "momentum", "state_dtype", "implementation")},
}


@dataclass(frozen=True, eq=False)
class ParamGroup:
    pattern: str | None  # None: all that no pattern takes
    rule: UpdateRule
    options: dict[str, Any]


class ParamGroups:
    def __init__(self, config: Config) -> None:
        self.config, self.seed = config.optimizer, config.debug.seed
        defaults = _make_groups(config, None)
        self._by_pattern = [group for own in config.optimizer.param_groups for group in _make_groups(config, own)]
        self.all, self._in_order = [*defaults, *self._by_pattern], [*self._by_pattern, *defaults]
        self._explicit = {own.pattern for own in config.optimizer.param_groups if own.name}
        read = {key for group in self.all for option in group.rule.options for key in _OPTION_KEYS.get(option, ())}
        keys = (key for keys in _OPTION_KEYS.values() for key in keys if key not in read)
        is_float32 = "bfloat16" not in (config.training.dtype, self.config.state_dtype)
        undoes = self.config.early_step_in_backward and self.config.early_step_clipping == "exact"
        self.compile_backend = config.compile.optimizer_backend
        self._compiles_nothing = self.compile_backend and is_float32 and not undoes
        self._unread = [f"optimizer.{key}" for key in keys if config.sets(f"optimizer.{key}")]

    def assign(self, model: Decoder) -> dict[str, ParamGroup]:
        """The group of each weight of a model, or of a part."""
        matrices = model.hidden_matrices()

        def takes(group: ParamGroup, name: str) -> bool:
            matches = group.pattern is None or fnmatchcase(name, group.pattern)
            return matches and (name in matrices or not group.rule.rule_for_the_rest)

        return {name: next(g for g in self._in_order if takes(g, name)) for name, _ in model.named_weights()}

    def notices(self) -> Iterator[str]:
        if self._compiles_nothing:
            yield (
                "No effect without bfloat16 weights, optimizer.state_dtype or the route exact: "
                "optimizer in compile.components."
            )
        if self._unread:
            names = " and ".join(dict.fromkeys(group.options["name"] for group in self.all))
            yield f"No effect with {names}: {', '.join(self._unread)}."

    def frozen_notices(self, model: Decoder) -> Iterator[str]:
        """Takes the whole model. Names the groups and the rule whose weights are all frozen."""
        groups = self.assign(model)
        trained = [groups[name] for name, weight in model.named_weights() if weight.requires_grad]
        for pattern in dict.fromkeys(group.pattern for group in self._by_pattern):
            if not any(group.pattern == pattern for group in trained):
                yield f"No effect, as its weights are all frozen: the pattern {pattern!r} in optimizer.param_groups."
        default = self.all[0]
        if default.rule.rule_for_the_rest and not any(group.rule is default.rule for group in trained):
            yield f"No effect, as none of the blocks' matrices is trained with it: optimizer.name = {self.config.name}."

    def refuse_empty(self, model: Decoder) -> None:
        """Takes the whole model, since a stage may rightly hold none of a group."""
        groups = self.assign(model)
        used = {group.pattern for group in groups.values()}
        for group in self._by_pattern:
            if group.pattern not in used:
                raise UserError(_no_match("optimizer.param_groups", str(group.pattern), list(groups)))
            if group.rule.rule_for_the_rest and group.pattern in self._explicit and group not in groups.values():
                raise UserError(
                    f"optimizer.param_groups: {group.options['name']} is for the blocks' matrices, and the pattern "
                    f"{group.pattern!r} takes none."
                )


def _make_groups(config: Config, own: ParamGroupConfig | None) -> list[ParamGroup]:
    """One, or two where the rule takes only the blocks' matrices."""
    overrides = own.model_dump(exclude_none=True, exclude={"pattern"}) if own else {}
    first = overrides.pop("name", config.optimizer.name)
    names = filter(None, (first, RULES[first].rule_for_the_rest))
    return [ParamGroup(own.pattern if own else None, RULES[name], _options(config, name, overrides)) for name in names]


def _options(config: Config, name: str, overrides: dict[str, Any]) -> dict[str, Any]:
    options = {"name": name, "lr": config.optimizer.lr}
    for option in RULES[name].options:
        if option not in _OPTION_KEYS and "." not in option:
            raise UserError(f"{name}'s options are {', '.join(_OPTION_KEYS)} or dotted keys, not {option!r}.")
        keys = [f"optimizer.{key}" for key in _OPTION_KEYS.get(option, ())] or [option]
        values = tuple(map(config.value_of, keys))
        options[option] = values if len(values) > 1 else values[0]
    if "state_dtype" in options:
        options["state_dtype"] = getattr(torch, config.optimizer.state_dtype or config.training.dtype)
    refuse(f"optimizer.param_groups sets {key}, which {name} does not read." for key in overrides if key not in options)
    if name not in BUILT_IN:
        try_rule(RULES[name], options | overrides)
    return options | overrides


def freeze(model: Decoder, patterns: Sequence[str]) -> None:
    """Apply model.frozen to the whole model. A tied weight goes by the embedding's name."""
    weights = dict(model.named_weights())
    for pattern in patterns:
        matches = [weight for name, weight in weights.items() if fnmatchcase(name, pattern)]
        if model.shape.tie_embeddings and fnmatchcase(OUTPUT_WEIGHT, pattern) > fnmatchcase(EMBEDDING_WEIGHT, pattern):
            raise UserError(f"model.frozen: {pattern!r} names the head, which is tied. Freeze {EMBEDDING_WEIGHT}.")
        if not matches:
            raise UserError(_no_match("model.frozen", pattern, list(weights)))
        for weight in matches:
            weight.requires_grad_(False)


def _no_match(key: str, pattern: str, names: list[str]) -> str:
    return (
        f"{key}: no parameter is left for the pattern {pattern!r}. It is a glob over whole names, such as "
        f"{names[1]}.{did_you_mean(pattern, names)}"
    )
