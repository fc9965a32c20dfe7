"""Which weights train, and with which rule and options, by globs over their names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torchtitan.config.schema import Config, ParamGroupConfig
from torchtitan.errors import UserError, did_you_mean, refuse
from torchtitan.models.decoder import EMBEDDING_WEIGHT, OUTPUT_WEIGHT, Decoder
from torchtitan.optim.rules.base import UpdateRule
from torchtitan.optim.rules.registry import BUILT_IN, RULES
from torchtitan.optim.rules.trial import try_rule

# The keys of [optimizer] behind each option that a rule can ask for.
_OPTION_KEYS = {"betas": ("beta1", "beta2"), **{name: (name,) for name in ("eps", "weight_decay", "implementation")}}


@dataclass(frozen=True, eq=False)
class ParamGroup:
    pattern: str | None  # None: all that no pattern takes
    rule: UpdateRule
    options: dict[str, Any]


class ParamGroups:
    def __init__(self, config: Config) -> None:
        self.config = config.optimizer
        self.default = _make_group(config, None)
        self.by_pattern = [_make_group(config, own) for own in config.optimizer.param_groups]
        self.all = [self.default, *self.by_pattern]
        read = {key for group in self.all for option in group.rule.options for key in _OPTION_KEYS.get(option, ())}
        keys = (key for keys in _OPTION_KEYS.values() for key in keys if key not in read)
        self._unread = [f"optimizer.{key}" for key in keys if config.sets(f"optimizer.{key}")]

    def of(self, name: str) -> ParamGroup:
        return next((group for group in self.by_pattern if fnmatchcase(name, str(group.pattern))), self.default)

    def notices(self) -> Iterator[str]:
        if self._unread:
            names = " and ".join(dict.fromkeys(group.options["name"] for group in self.all))
            yield f"No effect with {names}: {', '.join(self._unread)}."

    def refuse_empty(self, model: Decoder) -> None:
        """Takes the whole model, since a stage may rightly hold none of a group."""
        names = [name for name, _ in model.named_weights()]
        used = set(map(self.of, names))
        empty = (str(group.pattern) for group in self.by_pattern if group not in used)
        refuse(_no_match("optimizer.param_groups", pattern, names) for pattern in empty)


def _make_group(config: Config, own: ParamGroupConfig | None) -> ParamGroup:
    overrides = own.model_dump(exclude_none=True, exclude={"pattern"}) if own else {}
    name = overrides.pop("name", config.optimizer.name)
    rule, options = RULES[name], {"name": name, "lr": config.optimizer.lr}
    for option in rule.options:
        if option not in _OPTION_KEYS and "." not in option:
            raise UserError(f"{name}'s options are {', '.join(_OPTION_KEYS)} or dotted keys, not {option!r}.")
        keys = [f"optimizer.{key}" for key in _OPTION_KEYS.get(option, ())] or [option]
        values = tuple(map(config.value_of, keys))
        options[option] = values if len(values) > 1 else values[0]
    refuse(f"optimizer.param_groups sets {key}, which {name} does not read." for key in overrides if key not in options)
    if name not in BUILT_IN:
        try_rule(rule, options | overrides)
    return ParamGroup(own.pattern if own else None, rule, options | overrides)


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
