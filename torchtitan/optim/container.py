"""`OptimizerContainer`: one optimizer for all of this rank's model parts, which also owns gradient clipping."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from types import MappingProxyType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from torchtitan.config.schema import TrainingConfig
from torchtitan.distributed.device import record_stream_event
from torchtitan.distributed.shards import local_shard
from torchtitan.distributed.world import World
from torchtitan.errors import JobError, UserError
from torchtitan.models.decoder import EMBEDDING_WEIGHT, Decoder
from torchtitan.optim.clipping.routes import ROUTES, Clipping
from torchtitan.optim.groups import ParamGroup, ParamGroups
from torchtitan.optim.norm import GradientNorm
from torchtitan.optim.route import OnGradient, RouteSetup, StepOutcome
from torchtitan.optim.rules.base import UpdateRule
from torchtitan.optim.spikes import SpikeLimit
from torchtitan.optim.weight import MIN_CLIP_FACTOR, Weight
from torchtitan.utils.log import logger

# Runs forward and backward, identically on a replay, and calls its argument with each parameter whose gradient
# is final. It returns this rank's shares of values to sum over all ranks, such as the loss.
ForwardBackward = Callable[[Callable[[nn.Parameter], None]], Tensor]


class OptimizerContainer:
    """The trainer calls `step` with a function that runs forward and backward, and the route decides when to update."""

    def __init__(
        self, parts: Sequence[Decoder], groups: ParamGroups, training: TrainingConfig, clipping: Clipping, world: World
    ) -> None:
        _check_parts(parts, in_pipeline=world.layout.pipeline > 1)
        self.parts = parts
        self.world = world
        self.training = training
        # world.stage_group is created on first use. That must be now, on all ranks together, and not in a hook.
        needs_whole_matrices = any(group.rule.needs_whole_matrix for group in groups.all)
        self._stage_group = world.stage_group if needs_whole_matrices and world.stage_group.size() > 1 else None

        self.weights: dict[nn.Parameter, Weight] = {}  # the trainable ones
        self.frozen: list[Weight] = []  # only for metrics.layer_norms
        self._optimizers = _FixedTuple([self._add_part(part, groups, clipping.implementation) for part in parts])
        weights = list(self.weights.values())
        _bind_rules(weights, world, parts[0].compute_dtype)

        self.spike_limit = SpikeLimit(training.spike_sigma, training.norm_type)
        setup = RouteSetup(
            weights=weights,
            norm=GradientNorm(weights, world, training.norm_type),
            config=groups.config,
            max_norm=training.max_norm,
            frees_gradients=clipping.frees_gradients,
            can_undo=clipping.can_undo,
            spike_limit=self.spike_limit,
            compile_backend=groups.compile_backend,
        )
        self.route = ROUTES[clipping.route](setup)
        self._frees_without_accumulation = clipping.frees_without_accumulation
        self._steps_on_host_in_backward = clipping.in_backward and training.enable_cpu_offload
        self._worker = self._make_worker() if self._steps_on_host_in_backward else None

    def _add_part(self, part: Decoder, groups: ParamGroups, implementation: str) -> "PartOptimizer":
        def new_group(group: ParamGroup, lr_factor: float) -> dict[str, Any]:
            return {**group.scaled_options(lr_factor), "implementation": implementation, "params": []}

        # Every model part gets every group, even an empty one, so that the first is always the default group.
        # Under muP, a copy of a group follows for each other factor on its learning rate.
        param_groups = {(group, 1.0): new_group(group, 1.0) for group in groups.all}
        group_of = groups.assign(part)
        is_tie_split = part.shape.tie_embeddings and (part.tok_embeddings is None or part.output is None)
        weights = []
        for name, parameter in part.named_weights():
            on_two_stages = is_tie_split and name == EMBEDDING_WEIGHT
            is_second_copy = on_two_stages and part.tok_embeddings is None
            if not parameter.requires_grad:
                self.frozen.append(Weight(name, parameter, {}, UpdateRule(), is_second_copy=is_second_copy))
                continue
            group = group_of[name]
            lr_factor = group.lr_factor(part, name)
            param_group = param_groups.setdefault((group, lr_factor), new_group(group, lr_factor))
            param_group["params"].append(parameter)
            weight = Weight(
                name,
                parameter,
                param_group,
                group.rule,
                index=len(self.weights),
                seed=groups.seed,
                on_two_stages=on_two_stages,
                is_second_copy=is_second_copy,
                stage_group=self._stage_group if group.rule.needs_whole_matrix else None,
            )
            self.weights[parameter] = weight
            weights.append(weight)
        return PartOptimizer(list(param_groups.values()), weights)

    def _make_worker(self) -> ThreadPoolExecutor | None:
        """A thread that updates offloaded weights while backward continues."""
        if self._stage_group is not None and self.world.device.type == "cuda":
            # Its NCCL collectives would interleave with backward's in a different order on each rank.
            logger.warning("This optimizer exchanges whole matrices between GPUs, so it does not overlap backward.")
            return None
        return ThreadPoolExecutor(1, thread_name_prefix="optimizer")

    @property
    def optimizers(self) -> tuple["PartOptimizer", ...]:
        """Each model part's parameter groups and state, in the form of a torch.optim.Optimizer."""
        return self._optimizers

    @optimizers.setter
    def optimizers(self, value: object) -> None:
        _refuse_change()

    @property
    def lr(self) -> float:
        """The default parameter group's learning rate in the next step, before muP's factors."""
        return float(self._optimizers[0].param_groups[0]["lr"])

    def set_accumulation_steps(self, count: int) -> None:
        """Call this before a step. Accumulation keeps every gradient, so the route can then clip without a replay."""
        self.route.setup.frees_gradients = self._frees_without_accumulation and count == 1

    def step(self, forward_backward: ForwardBackward, observe: OnGradient | None = None) -> StepOutcome:
        """Takes one training step. `forward_backward` is called once, or twice if the route replays the step.

        `observe` sees this rank's shard of each gradient once, before it is clipped.
        """
        self._check_trainable_weights_unchanged()
        n_passes = 0

        def backward(on_gradient: OnGradient) -> Tensor:
            nonlocal n_passes
            n_passes += 1
            return self._run_pass(forward_backward, on_gradient, observe if n_passes == 1 else None)

        outcome = self.route.step(backward)
        self._check_clip_factor(outcome)
        self.spike_limit.record(outcome.grad_norm)
        return outcome

    def _run_pass(
        self, forward_backward: ForwardBackward, on_gradient: OnGradient, observe: OnGradient | None
    ) -> Tensor:
        """Runs forward and backward once, and moves each final gradient from its parameter to the route."""
        pending = dict(self.weights)
        futures: list[Future[None]] = []

        @torch.no_grad()
        def pass_to_route(weight: Weight, gradient: Tensor, wait_for_copy: Callable[[], None] | None) -> None:
            if wait_for_copy:
                wait_for_copy()
            shard = local_shard(gradient).contiguous()
            if observe:
                observe(weight, shard)
            on_gradient(weight, shard)

        def on_final(parameter: nn.Parameter) -> None:
            gradient = parameter.grad
            parameter.grad = None
            if parameter not in pending or gradient is None:
                raise RuntimeError(f"the gradient of {self.weights[parameter].name} was reported twice in one step")
            weight = pending.pop(parameter)
            # An offloaded gradient's copy to the host may still be in flight.
            wait_for_copy = record_stream_event(self.world.device) if self._steps_on_host_in_backward else None
            if self._worker:
                futures.append(self._worker.submit(pass_to_route, weight, gradient, wait_for_copy))
            else:
                pass_to_route(weight, gradient, wait_for_copy)

        shares = forward_backward(on_final)
        for future in futures:
            future.result()
        if pending:
            name = next(iter(pending.values())).name
            raise JobError(f"{name} got no gradient, so it would never train. Use it, or list it in model.frozen.")
        return shares

    def _check_trainable_weights_unchanged(self) -> None:
        trainable = {name for part in self.parts for name in _trainable(part)}
        if changed := sorted(trainable ^ {weight.name for weight in self.weights.values()}):
            raise UserError(
                f"{changed[0]} was frozen, unfrozen, added or removed after the trainer was built, which the optimizer "
                "does not support. Set model.frozen, which may change when a run resumes."
            )

    def _check_clip_factor(self, outcome: StepOutcome) -> None:
        """Refuses settings under which clipping makes the gradients underflow.

        With ordinary settings only a huge spike can do that, and a spike is no reason to stop the run.
        """
        max_norm, norm_type = self.training.max_norm, self.training.norm_type
        has_extreme_settings = norm_type < 1 or max_norm < 1e-30
        was_clipped = outcome.clipped and not outcome.skipped
        if has_extreme_settings and was_clipped and max_norm < MIN_CLIP_FACTOR * outcome.grad_norm:
            raise UserError(
                f"Clipping a gradient norm of {outcome.grad_norm:.3g} to {max_norm:g} makes the gradients underflow "
                f"in float32. Raise training.max_norm or training.norm_type, which is {norm_type:g}."
            )

    def state_dict(self) -> dict[str, Any]:
        """The live state tensors, by parameter name. Hyperparameters are not saved; they come from the config."""
        return {
            f"state.{weight.name}.{key}": tensor
            for weight in self.weights.values()
            for key, tensor in weight.state.items()
        }

    def check_saved(self, saved: Collection[str]) -> None:
        """Given the keys of a saved `state_dict`, refuses a checkpoint in which a weight had another update rule."""
        saved_keys: dict[str, set[str]] = {}
        for entry in saved:
            name, _, key = entry.removeprefix("state.").rpartition(".")
            saved_keys.setdefault(name, set()).add(key)
        for weight in self.weights.values():
            if weight.name in saved_keys and saved_keys[weight.name] != set(weight.state):
                raise UserError(
                    f"{weight.name} was trained with another optimizer than {weight.group['name']}: its saved state is "
                    f"{', '.join(sorted(saved_keys[weight.name]))}. Restore optimizer.name and param_groups, or reset "
                    "the state with --checkpoint.exclude_from_loading optimizer."
                )
        if unfrozen := [weight.name for weight in self.weights.values() if weight.name not in saved_keys]:
            logger.info(
                f"{len(unfrozen)} weights, such as {unfrozen[0]}, were frozen in the checkpoint, so they start with "
                "new optimizer state"
            )

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replaces all state. A weight without entries gets initial state, which may depend on its current values."""
        for weight in self.weights.values():
            prefix = f"state.{weight.name}."
            is_saved = prefix + "step" in state
            tensors = {key: state[prefix + key] for key in weight.state} if is_saved else weight.initial_state()
            for key, tensor in tensors.items():
                weight.local_state[key].copy_(local_shard(tensor))

    def reset_state(self) -> None:
        """Gives every weight initial state. Call it after the weights are loaded."""
        self.load_state_dict({})

    def close(self) -> None:
        if self._worker:
            self._worker.shutdown(cancel_futures=True)


def _trainable(part: Decoder) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in part.named_weights() if parameter.requires_grad}


def _check_parts(parts: Sequence[Decoder], *, in_pipeline: bool) -> None:
    if not parts:
        raise ValueError("an optimizer needs at least one model part")
    seen: set[nn.Parameter] = set()
    for index, part in enumerate(parts):
        parameters = set(_trainable(part).values())
        if not parameters and not in_pipeline:  # a pipeline stage may hold only frozen weights
            raise ValueError(f"model part {index} has no parameter to train")
        if any(parameter.is_meta for parameter in parameters):
            raise ValueError(f"model part {index} is still on the meta device")
        if parameters & seen:
            raise ValueError(f"model part {index} shares a parameter with another, which would step it twice")
        seen |= parameters


def _bind_rules(weights: Sequence[Weight], world: World, compute_dtype: torch.dtype) -> None:
    for rule in dict.fromkeys(weight.rule for weight in weights):
        weights_of_rule = [weight for weight in weights if weight.rule is rule]
        bound_rule = rule.bind(weights_of_rule, world, compute_dtype)
        for weight in weights_of_rule:
            weight.rule = bound_rule


def _refuse_change(*args: Any, **kwargs: Any) -> NoReturn:
    raise UserError(
        "The trainer updates weights through update rules, so this would have no effect. For another optimizer, use "
        "torchtitan.register_optimizer and optimizer.name; for groups, optimizer.param_groups; to act on a step, "
        "torchtitan.register_callback. A group's lr and options can be set between steps."
    )


class PartOptimizer(torch.optim.Optimizer):
    """A view of one model part's parameter groups and state, for code that expects a torch.optim.Optimizer.

    A group's options can be set, and state tensors can be changed in place. Any other change would have no effect on
    training, so it raises an error.
    """

    def __init__(self, groups: Sequence[dict[str, Any]], weights: Sequence[Weight]) -> None:
        super().__init__(list(groups), {})
        state = {weight.parameter: weight.state for weight in weights}
        vars(self).update(param_groups=tuple(self.param_groups), state=MappingProxyType(state))
        for name in ("add_param_group", "load_state_dict", "register_step_pre_hook", "register_step_post_hook"):
            vars(self)[name] = _refuse_change

    def step(self, closure: Any = None) -> NoReturn:
        _refuse_change()


class _FixedTuple(tuple[PartOptimizer, ...]):
    """A tuple whose list methods raise `_refuse_change`'s error, for code that expects a list of optimizers."""

    __setitem__ = __delitem__ = append = extend = insert = pop = remove = clear = _refuse_change
