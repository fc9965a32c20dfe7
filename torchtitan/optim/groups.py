"""Parameter groups by name pattern."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from torchtitan.config.schema import OptimizerConfig
from torchtitan.errors import did_you_mean


def _group_index(name: str, config: OptimizerConfig) -> int | None:
    matches = (index for index, group in enumerate(config.param_groups) if fnmatchcase(name, group.pattern))
    return next(matches, None)


def make_groups(named: Iterable[tuple[str, nn.Parameter]], config: OptimizerConfig) -> list[dict[str, Any]]:
    groups: dict[int | None, dict[str, Any]] = {}
    for name, parameter in named:
        index = _group_index(name, config)
        own = {} if index is None else config.param_groups[index].model_dump(exclude_none=True)
        groups.setdefault(index, {**own, "params": []})["params"].append((name, parameter))
    return list(groups.values())


def empty_group_problems(names: list[str], config: OptimizerConfig) -> Iterator[str]:
    """`names` are the whole model's, since a stage may rightly hold none of a group."""
    used = {_group_index(name, config) for name in names}
    for index, group in enumerate(config.param_groups):
        if index not in used:
            yield (
                f"optimizer.param_groups: no parameter is left for the pattern {group.pattern!r}. It is a "
                f"glob over whole names, such as {names[1]}.{did_you_mean(group.pattern, names)}"
            )
