"""One optimizer for the whole model, however many parts this rank holds. It owns clipping."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan.config.schema import OptimizerConfig, TrainingConfig
from torchtitan.distributed.device import mark_queued_work
from torchtitan.distributed.shards import local_piece
from torchtitan.distributed.world import World
from torchtitan.errors import JobError, UserError
from torchtitan.models.decoder import EMBEDDING_WEIGHT, Decoder
from torchtitan.optim.early_step.routes import ROUTES
from torchtitan.optim.groups import make_groups
from torchtitan.optim.guard import Clipping
from torchtitan.optim.norm import GradientNorm
from torchtitan.optim.route import OnGradient, RouteSetup, StepOutcome
from torchtitan.optim.weight import SMALLEST_FACTOR, Weight

# Runs forward and backward, the same way each time, and names each parameter whose gradient is final.
RunStep = Callable[[Callable[[nn.Parameter], None]], Tensor]


class OptimizerContainer:
    def __init__(
        self,
        parts: Sequence[Decoder],
        config: OptimizerConfig,
        training: TrainingConfig,
        clipping: Clipping,
        world: World,
    ) -> None:
        _check_parts(parts, in_pipeline=world.layout.pipeline > 1)
        self.world, self._max_norm, self._norm_type = world, training.max_norm, training.norm_type
        self.optimizers: list[torch.optim.Optimizer] = []
        self.weights: dict[nn.Parameter, Weight] = {}
        for part in parts:
            self._add(part, config, clipping.implementation)
        weights = list(self.weights.values())
        norm = GradientNorm(weights, world, training.norm_type)
        setup = RouteSetup(weights, norm, config, training.max_norm, clipping.frees_gradients, clipping.can_undo)
        self.route = ROUTES[clipping.route](setup)
        overlaps = clipping.in_backward and training.enable_cpu_offload
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="optimizer") if overlaps else None

    def _add(self, part: Decoder, config: OptimizerConfig, implementation: str) -> None:
        trained = [(name, weight) for name, weight in part.named_weights() if weight.requires_grad]
        if not trained:
            return
        fused = implementation == "fused"
        optimizer = getattr(torch.optim, config.name)(
            make_groups(trained, config),
            lr=config.lr,
            betas=(config.beta1, config.beta2),
            eps=config.eps,
            weight_decay=config.weight_decay,
            fused=fused,
            foreach=implementation == "foreach",
        )
        self.optimizers.append(optimizer)
        tie_is_cut = part.shape.tie_embeddings and None in (part.tok_embeddings, part.output)
        for group in optimizer.param_groups:
            for name, parameter in zip(group["param_names"], group["params"], strict=True):
                # Made now and not at the first step, so that it can be saved and loaded as it is.
                state = optimizer.state[parameter] = {
                    "step": torch.zeros((), device=parameter.device if fused else "cpu"),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }
                shared = tie_is_cut and name == EMBEDDING_WEIGHT
                is_copy = shared and part.tok_embeddings is None
                self.weights[parameter] = Weight(name, parameter, group, state, len(self.weights), shared, is_copy)

    def step(self, run: RunStep) -> StepOutcome:
        """Take one training step. `run` is called once, or twice where a step has to be replayed."""
        outcome = self.route.step(partial(self._backward, run))
        self._refuse_clipping_to_nothing(outcome)
        return outcome

    def _refuse_clipping_to_nothing(self, outcome: StepOutcome) -> None:
        """With ordinary settings only a spike gets here, and that is no reason to stop."""
        if not outcome.clipped or outcome.skipped or not (self._norm_type < 1 or self._max_norm < 1e-30):
            return
        if self._max_norm < SMALLEST_FACTOR * outcome.grad_norm:
            raise UserError(
                f"Clipping a gradient norm of {outcome.grad_norm:.3g} to {self._max_norm:g} leaves nothing of the "
                f"gradient in float32. Raise training.max_norm or training.norm_type, which is {self._norm_type:g}."
            )

    def _backward(self, run: RunStep, on_gradient: OnGradient) -> Tensor:
        waiting = dict(self.weights)
        queued: list[Future[None]] = []

        @torch.no_grad()
        def hand_over(weight: Weight, gradient: Tensor, wait: Callable[[], None] = lambda: None) -> None:
            wait()
            on_gradient(weight, local_piece(gradient).contiguous())

        def take(parameter: nn.Parameter) -> None:
            gradient, parameter.grad = parameter.grad, None
            if parameter not in waiting or gradient is None:
                raise RuntimeError(f"the gradient of {self.weights[parameter].name} was final twice in a step")
            weight = waiting.pop(parameter)
            if self._worker:
                # The gradient may still be on its way to the host.
                queued.append(self._worker.submit(hand_over, weight, gradient, mark_queued_work(self.world.device)))
            else:
                hand_over(weight, gradient)

        shares = run(take)
        for work in queued:
            work.result()
        if waiting:
            name = next(iter(waiting.values())).name
            raise JobError(f"{name} got no gradient, so it would never train. Use it in forward, or freeze it.")
        return shares

    def state_dict(self) -> dict[str, Any]:
        """The live tensors, by parameter name. Hyperparameters come from the configuration."""
        return {
            f"state.{weight.name}.{key}": tensor
            for weight in self.weights.values()
            for key, tensor in weight.state.items()
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for weight in self.weights.values():
            for key, tensor in weight.state.items():
                local_piece(tensor).copy_(local_piece(state[f"state.{weight.name}.{key}"]))

    def close(self) -> None:
        if self._worker:
            self._worker.shutdown(cancel_futures=True)


def _check_parts(parts: Sequence[Decoder], *, in_pipeline: bool) -> None:
    if not parts:
        raise ValueError("an optimizer needs at least one model part")
    seen: set[nn.Parameter] = set()
    for index, part in enumerate(parts):
        trained = {parameter for parameter in part.parameters() if parameter.requires_grad}
        if not (trained or in_pipeline):  # a stage may hold only frozen weights
            raise ValueError(f"model part {index} has no parameter to train")
        if any(parameter.is_meta for parameter in trained):
            raise ValueError(f"model part {index} is still on the meta device")
        if trained & seen:
            raise ValueError(f"model part {index} shares a parameter with another, which would step it twice")
        seen |= trained
