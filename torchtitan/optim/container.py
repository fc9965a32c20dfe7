"""One optimizer for the whole model, however many parts this rank holds. It owns the groups, clipping and state."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan.config.schema import TrainingConfig
from torchtitan.distributed.device import mark_queued_work
from torchtitan.distributed.shards import local_shard
from torchtitan.distributed.world import World
from torchtitan.errors import JobError, UserError
from torchtitan.models.decoder import EMBEDDING_WEIGHT, Decoder
from torchtitan.optim.clipping.routes import ROUTES, Clipping
from torchtitan.optim.groups import ParamGroups
from torchtitan.optim.norm import GradientNorm
from torchtitan.optim.part_optimizer import PartOptimizer, PartOptimizers, refuse_change
from torchtitan.optim.route import OnGradient, RouteSetup, StepOutcome
from torchtitan.optim.rules.base import UpdateRule
from torchtitan.optim.spikes import SpikeLimit
from torchtitan.optim.weight import SMALLEST_FACTOR, Weight
from torchtitan.utils.log import logger

# Runs forward and backward, the same way each time, and names each parameter whose gradient is final.
RunStep = Callable[[Callable[[nn.Parameter], None]], Tensor]


class OptimizerContainer:
    def __init__(
        self, parts: Sequence[Decoder], groups: ParamGroups, training: TrainingConfig, clipping: Clipping, world: World
    ) -> None:
        _check_parts(parts, in_pipeline=world.layout.pipeline > 1)
        self.parts, self.world, self.training = parts, world, training
        # Made now, on all ranks together, since a hook cannot make a process group.
        needs_stage_group = any(group.rule.needs_whole_matrix for group in groups.all)
        self._stage_group = world.stage_group if needs_stage_group and world.stage_group.size() > 1 else None
        self.weights: dict[nn.Parameter, Weight] = {}
        self.frozen: list[Weight] = []  # only to be measured
        self._optimizers = PartOptimizers([self._add(part, groups, clipping.implementation) for part in parts])
        weights = list(self.weights.values())
        for rule in dict.fromkeys(weight.rule for weight in weights):
            own = [weight for weight in weights if weight.rule is rule]
            bound = rule.for_run(own, world, parts[0].compute_dtype)
            for weight in own:
                weight.rule = bound
        norm = GradientNorm(weights, world, training.norm_type)
        self.spike_limit = SpikeLimit(training.spike_sigma, training.norm_type)
        setup = RouteSetup(
            weights,
            norm,
            groups.config,
            training.max_norm,
            clipping.frees_gradients,
            clipping.can_undo,
            self.spike_limit,
            groups.compile_backend,
        )
        self.route = ROUTES[clipping.route](setup)
        self._is_offloaded = clipping.in_backward and training.enable_cpu_offload
        # A second thread's NCCL collectives would interleave with backward's in another order on each rank.
        exchanges_on_gpus = self._stage_group is not None and world.device.type == "cuda"
        overlaps = self._is_offloaded and not exchanges_on_gpus
        if self._is_offloaded and not overlaps:
            logger.warning("A rule that exchanges whole matrices between GPUs steps within backward, without overlap.")
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="optimizer") if overlaps else None

    optimizers = property(lambda self: self._optimizers, refuse_change, doc="One PartOptimizer for each model part.")

    @property
    def lr(self) -> float:
        """The rate of the coming step, for parameters in no group of their own."""
        return float(self._optimizers[0].param_groups[0]["lr"])

    def _add(self, part: Decoder, groups: ParamGroups, implementation: str) -> PartOptimizer:
        # Every part has every group, so that the first is always the default one.
        own = {group: {**group.options, "implementation": implementation, "params": []} for group in groups.all}
        tie_is_cut = part.shape.tie_embeddings and None in (part.tok_embeddings, part.output)
        weights, group_of = [], groups.assign(part)
        for name, parameter in part.named_weights():
            is_shared = tie_is_cut and name == EMBEDDING_WEIGHT
            is_second_copy = is_shared and part.tok_embeddings is None
            if not parameter.requires_grad:
                self.frozen.append(Weight(name, parameter, {}, UpdateRule(), is_second_copy=is_second_copy))
                continue
            group = group_of[name]
            own[group]["params"].append(parameter)
            self.weights[parameter] = weight = Weight(
                name,
                parameter,
                own[group],
                group.rule,
                index=len(self.weights),
                seed=groups.seed,
                on_two_stages=is_shared,
                is_second_copy=is_second_copy,
                stage_group=self._stage_group if group.rule.needs_whole_matrix else None,
            )
            weights.append(weight)
        return PartOptimizer(list(own.values()), weights)

    def step(self, run: RunStep, observe: OnGradient | None = None) -> StepOutcome:
        """Take one training step. `run` is called once, or twice where the step has to be replayed.

        `observe` sees each gradient's local shard once, before it is clipped.
        """
        self._refuse_late_freezing()
        observers = iter([observe])  # a replay finds none left
        outcome = self.route.step(lambda on_gradient: self._backward(run, next(observers, None), on_gradient))
        self._refuse_clipping_to_nothing(outcome)
        self.spike_limit.enter(outcome.grad_norm)
        return outcome

    def _backward(self, run: RunStep, observe: OnGradient | None, on_gradient: OnGradient) -> Tensor:
        waiting = dict(self.weights)
        queued: list[Future[None]] = []

        @torch.no_grad()
        def hand_over(weight: Weight, gradient: Tensor, wait_for_copy: Callable[[], None] | None = None) -> None:
            if wait_for_copy:
                wait_for_copy()
            shard = local_shard(gradient).contiguous()
            if observe:
                observe(weight, shard)
            on_gradient(weight, shard)

        def take(parameter: nn.Parameter) -> None:
            gradient, parameter.grad = parameter.grad, None
            if parameter not in waiting or gradient is None:
                raise RuntimeError(f"the gradient of {self.weights[parameter].name} was final twice in a step")
            weight = waiting.pop(parameter)
            # An offloaded gradient may still be on its way to the host.
            wait_for_copy = mark_queued_work(self.world.device) if self._is_offloaded else None
            if self._worker:
                queued.append(self._worker.submit(hand_over, weight, gradient, wait_for_copy))
            else:
                hand_over(weight, gradient, wait_for_copy)

        shares = run(take)
        for work in queued:
            work.result()
        if waiting:
            name = next(iter(waiting.values())).name
            raise JobError(f"{name} got no gradient, so it would never train. Use it, or name it in model.frozen.")
        return shares

    def _refuse_late_freezing(self) -> None:
        now = {name for part in self.parts for name, _ in _trained(part)}
        if changed := sorted(now ^ {weight.name for weight in self.weights.values()}):
            raise UserError(
                f"{changed[0]} was frozen, thawed, added or removed after the trainer was built, which the optimizer "
                "cannot follow. Set model.frozen; it may change at a resume."
            )

    def _refuse_clipping_to_nothing(self, outcome: StepOutcome) -> None:
        """With ordinary settings only a spike gets here, and that is no reason to stop."""
        max_norm, norm_type = self.training.max_norm, self.training.norm_type
        if not outcome.clipped or outcome.skipped or not (norm_type < 1 or max_norm < 1e-30):
            return
        if max_norm < SMALLEST_FACTOR * outcome.grad_norm:
            raise UserError(
                f"Clipping a gradient norm of {outcome.grad_norm:.3g} to {max_norm:g} leaves nothing of the "
                f"gradient in float32. Raise training.max_norm or training.norm_type, which is {norm_type:g}."
            )

    def state_dict(self) -> dict[str, Any]:
        """The live tensors, by parameter name. Hyperparameters come from the configuration."""
        return {
            f"state.{weight.name}.{key}": tensor
            for weight in self.weights.values()
            for key, tensor in weight.state.items()
        }

    def check_saved(self, saved: Collection[str]) -> None:
        """Refuse a checkpoint whose keys, as state_dict names them, are another rule's."""
        keys_of: dict[str, set[str]] = {}
        for name, _, key in (entry.removeprefix("state.").rpartition(".") for entry in saved):
            keys_of.setdefault(name, set()).add(key)
        for weight in self.weights.values():
            if keys_of.get(weight.name, set(weight.state)) != set(weight.state):
                raise UserError(
                    f"{weight.name} was trained with another optimizer than {weight.group['name']}: its saved state is "
                    f"{', '.join(sorted(keys_of[weight.name]))}. Set optimizer.name and param_groups back, or start "
                    "the state afresh with --checkpoint.exclude_from_loading optimizer."
                )
        if thawed := [weight.name for weight in self.weights.values() if weight.name not in keys_of]:
            logger.info(f"{len(thawed)} weights were frozen, such as {thawed[0]}, so their state starts afresh")

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A weight that has no entries gets fresh state, made from the values that it has now."""
        for weight in self.weights.values():
            prefix = f"state.{weight.name}."
            own = {key: state[prefix + key] for key in weight.state} if prefix + "step" in state else None
            for key, tensor in (own or weight.fresh_state()).items():
                weight.local_state[key].copy_(local_shard(tensor))

    def reset_state(self) -> None:
        """Make every weight's state anew, from the values that it has now."""
        self.load_state_dict({})

    def close(self) -> None:
        if self._worker:
            self._worker.shutdown(cancel_futures=True)


def _trained(part: Decoder) -> list[tuple[str, nn.Parameter]]:
    return [(name, weight) for name, weight in part.named_weights() if weight.requires_grad]


def _check_parts(parts: Sequence[Decoder], *, in_pipeline: bool) -> None:
    if not parts:
        raise ValueError("an optimizer needs at least one model part")
    seen: set[nn.Parameter] = set()
    for index, part in enumerate(parts):
        trained = {parameter for _, parameter in _trained(part)}
        if not (trained or in_pipeline):  # a stage may hold only frozen weights
            raise ValueError(f"model part {index} has no parameter to train")
        if any(parameter.is_meta for parameter in trained):
            raise ValueError(f"model part {index} is still on the meta device")
        if trained & seen:
            raise ValueError(f"model part {index} shares a parameter with another, which would step it twice")
        seen |= trained
