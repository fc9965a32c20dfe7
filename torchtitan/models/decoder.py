"""The base class of all models: a token embedding, a stack of blocks, a final norm and an output head."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ParallelStyle

from torchtitan.distributed.device import device_name, has_grouped_gemm
from torchtitan.errors import UserError
from torchtitan.models.attention import Attend, CausalAttention
from torchtitan.models.carried import TOKENS, CarriedTensors, Carrying, reads_tokens
from torchtitan.models.experts import Experts, Router
from torchtitan.models.families import Family
from torchtitan.models.head import OutputHead
from torchtitan.models.hugging_face import HuggingFaceFormat
from torchtitan.models.init import InitialValue, Normal, initialize
from torchtitan.models.layers import RMSNorm
from torchtitan.models.loss_terms import LossTerms
from torchtitan.models.mup import Scaling, WeightClass
from torchtitan.models.rope import rotations
from torchtitan.models.shape import Shape

EMBEDDING_WEIGHT = "tok_embeddings.weight"
OUTPUT_WEIGHT = "output.weight"


class Decoder(nn.Module):
    """A decoder-only transformer. A subclass must implement `make_block` and `block_init`.

    The model is built on the meta device, then parallelized, and only then given memory, by `materialize`. A pipeline
    stage is this model with some modules removed, so a weight has the same name in every layout.
    """

    shape_type: type[Shape] = Shape
    hugging_face: type[HuggingFaceFormat] | None = None  # needed for import and export
    loss_term_names: tuple[str, ...] = ()  # the names of the auxiliary losses that the blocks pass to add_loss

    def __init_subclass__(cls, family: Family | None = None, **options: Any) -> None:
        """A built-in model takes its shape type and format from the declaration in `families/`."""
        super().__init_subclass__(**options)
        if family is not None:
            cls.shape_type = family.shape_type
            cls.hugging_face = family.hugging_face

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.loss_terms = LossTerms()
        self.choice_counts = shape.n_layers, shape.experts_in_a_layer  # the shape of `counts` in end_step
        self.compute_dtype: torch.dtype = torch.float32
        self.mup_scalings: dict[str, Scaling] = {}  # by weight; empty without model.base_dim
        self.tensor_rank = 0  # which slice of the sequence this rank holds between blocks
        # Called as make_attention(positions, documents, window). Context parallelism and the KV cache replace it.
        self.make_attention: Callable[[Tensor, Tensor | None, int], Attend] = CausalAttention
        # On a pipeline stage, the modules of other stages are None, or missing from `layers`.
        self.tok_embeddings: nn.Embedding | None = nn.Embedding(shape.vocab_size, shape.dim)
        self.layers = nn.ModuleDict({str(index): self.make_layer(index) for index in range(shape.n_layers)})
        self.norm: nn.Module | None = RMSNorm(shape.dim, eps=shape.norm_eps)
        self.output: OutputHead | None = OutputHead(shape.dim, shape.vocab_size)
        self.tie_weights()

    def __setattr__(self, name: str, value: Any) -> None:
        """Gives the logit transform to the head, also to one that a subclass puts in its place."""
        super().__setattr__(name, value)
        if name == "output" and value is not None and type(self).transform_logits is not Decoder.transform_logits:
            value.transform = self.transform_logits

    def forward(
        self,
        x: Tensor,
        *,
        positions: Tensor | None = None,
        labels: Tensor | None = None,
        documents: Tensor | None = None,
        tokens: Tensor | None = None,
    ) -> Tensor:
        """Returns the logits [batch, seq, vocab_size], or with `labels` [batch, seq] the loss summed over tokens.

        `x` holds token ids [batch, seq]. Between pipeline stages, the input and the output are instead the hidden
        state and the carried tensors side by side, and a stage whose blocks read the token ids gets them as `tokens`.
        `positions` is [batch, seq] with identical rows, because a pipeline splits it into microbatches together with x.
        `documents` [batch, seq_len] gives the document at each position, and attention stays within a document. It
        covers the whole sequence even under context parallelism, where seq is only this rank's part of seq_len.
        """
        positions = torch.arange(x.shape[1], device=x.device) if positions is None else positions[0]  # [seq]
        if self.tok_embeddings is not None:
            tokens = x
            x = self.tok_embeddings(tokens).to(self.compute_dtype)  # [batch, seq, dim]
        if tokens is not None:  # under tensor parallelism, x has only a slice of the positions
            tokens = tokens.unflatten(1, (-1, x.shape[1]))[:, self.tensor_rank].contiguous()
        carried = CarriedTensors(self.carried_widths(), x)
        if self.tok_embeddings is None:
            x = carried.unpack(x)
        else:
            assert tokens is not None
            x = self.loss_terms.attach(carried.update(self.transform_embeddings(x, tokens)), 0, positions, documents)

        windows = [self.shape.window_of(int(layer)) for layer in self.layers]
        attend = {window: self.make_attention(positions, documents, window) for window in set(windows)}
        ropes = [self.shape.rope_of(int(layer)) for layer in self.layers]
        tables = {rope: self.make_rotations(rope, positions) for rope in set(ropes)}
        for (layer, block), rope, window in zip(self.layers.items(), ropes, windows, strict=True):
            output = block(x, tables[rope], attend[window], **carried.arguments_for(block, tokens))
            x = self.loss_terms.attach(carried.update(output), int(layer), positions, documents)

        if self.norm is not None:
            x = self.norm(self.transform_hidden(x, carried.values))
        return carried.pack(x) if self.output is None else self.output(x, labels)

    # What a subclass implements or overrides.

    def make_block(self) -> nn.Module:
        """Returns a module that is called as block(hidden, rotations, attend), and returns the next hidden state.

        Its forward may have further parameters: `tokens` for the token ids, and the names of carried tensors.
        """
        raise NotImplementedError

    def make_layer(self, layer: int) -> nn.Module:
        """Override this instead of `make_block` if the blocks differ by layer."""
        return self.make_block()

    def make_rotations(self, rope: Shape, positions: Tensor) -> Tensor:
        """The RoPE table for the layers whose `shape.rope_of` is `rope`."""
        return rotations(rope, positions)

    def transform_embeddings(self, x: Tensor, tokens: Tensor) -> Tensor | Carrying:
        """Maps the embeddings [batch, seq, dim] of the tokens [batch, seq] to the first block's input."""
        return x

    def transform_hidden(self, x: Tensor, carried: dict[str, Tensor]) -> Tensor:
        """Maps the last block's output [batch, seq, dim] to the input of the final norm."""
        return x

    def transform_logits(self, logits: Tensor) -> Tensor:
        """An elementwise function of float32 logits, such as a soft cap. It cannot use parameters."""
        return logits

    def carried_widths(self) -> dict[str, int]:
        """The name and last dimension of each tensor that `carry` passes on. They are zeros until they are set."""
        return {}

    def module_stages(self) -> dict[str, str]:
        """For each module that a subclass adds outside the blocks, the module whose pipeline stage it shares.

        That is "tok_embeddings" if `transform_embeddings` uses it, and "norm" if `transform_hidden` does.
        """
        return {}

    def block_init(self, layer: int, name: str) -> InitialValue:
        """Returns the initial value of a block's parameter or buffer, given its name within the block."""
        raise self._no_initial_value(f"layers.{layer}.{name}")

    def initial_value(self, name: str) -> InitialValue:
        """The same as `block_init`, given a full name. Override it for parameters and buffers outside the blocks."""
        if name.startswith("layers."):
            _, layer, name_in_block = name.split(".", 2)
            return self.block_init(int(layer), name_in_block)
        if name == OUTPUT_WEIGHT or (name == EMBEDDING_WEIGHT and self.shape.tie_embeddings):
            std = self.shape.dim**-0.5
            return Normal(std, limit=3 * std)
        if name == EMBEDDING_WEIGHT:
            return Normal(1.0)
        if name == "norm.weight":
            return 1.0
        raise self._no_initial_value(name)

    def mup_class(self, name: str, default: WeightClass) -> WeightClass:
        """Returns a weight's class under muP, given its full name and the class that follows from its sizes."""
        return default

    def block_tensor_plan(self) -> dict[str, ParallelStyle]:
        """Returns a block's plan for `parallelize_module`. The block's input and output are sharded by sequence."""
        raise UserError(f"{type(self).__name__} has no tensor-parallel plan. Set tensor_parallel_degree = 1.")

    def layer_tensor_plan(self, layer: int) -> dict[str, ParallelStyle]:
        """Override this as well as `block_tensor_plan` if the blocks differ by layer."""
        return self.block_tensor_plan()

    def tensor_plan(self) -> dict[str, ParallelStyle]:
        """The plan for the modules that a subclass adds outside the blocks, and optionally for the final norm."""
        return {}

    def end_step(self, counts: Tensor, *, applied: bool) -> dict[str, float]:
        """Is called once after each step, and returns metrics.

        `counts` [n_layers, n_experts] holds the step's tokens per expert, summed over all ranks. Update state that
        lasts from step to step here, and only if the optimizer `applied` the step.
        """
        return {}

    def reset_training_state(self) -> None:
        """Resets the state that `end_step` keeps. Is called when a new run loads only the weights of another run."""

    def keep_only(self, module_names: Collection[str]) -> None:
        """Turns this model into a pipeline stage."""
        all_modules = self.shape.module_names()
        stages = {name: name for name in ("tok_embeddings", "norm", "output")} | self.module_stages()
        if len(module_names) < len(all_modules) and type(self).keep_only is Decoder.keep_only:
            for name, _ in self.named_parameters():
                if name.partition(".")[0] not in ("layers", *stages):
                    raise UserError(
                        f"{name} belongs to no pipeline stage. Move it into the embedding, a block or the norm, "
                        f"or give it a stage in {type(self).__name__}.module_stages."
                    )
        for name, stage_of in stages.items():
            if stage_of not in module_names:
                setattr(self, name, None)
        for index in list(self.layers):
            if f"layers.{index}" not in module_names:
                del self.layers[index]

    # What the rest of the framework asks about the blocks, so that it need not know their modules.

    def declaration_problems(self) -> Iterator[str]:
        """The mistakes in what the subclass declares. Call it on the whole model."""
        model = type(self).__name__
        for name, stage_of in self.module_stages().items():
            if "." in name or name in ("layers", *self.shape.module_names()) or not hasattr(self, name):
                yield f"{model}.module_stages has {name!r}, which is not an attribute that the model adds."
            if stage_of not in self.shape.module_names():
                yield f'{model}.module_stages puts {name} with {stage_of!r}. Use "tok_embeddings" or "norm".'
        if TOKENS in self.carried_widths():
            yield f"{model}.carried_widths has {TOKENS!r}, which is the name of the token ids. Rename it."
        if self.norm is None and type(self).transform_hidden is not Decoder.transform_hidden:
            yield f"{model}.transform_hidden runs with the final norm, which is None. Use nn.Identity() instead."

    @property
    def reads_tokens(self) -> bool:
        return any(map(reads_tokens, self.layers.values()))

    @property
    def stage_output_dim(self) -> int:
        """The last dimension of what one pipeline stage sends to the next."""
        return self.shape.dim + sum(self.carried_widths().values())

    def weights_with(self, module_name: str) -> list[nn.Parameter]:
        """The weights of one of `shape.module_names()`, and of the added modules that share its stage."""
        weights = list(self.get_submodule(module_name).parameters())
        if added := {name for name, stage_of in self.module_stages().items() if stage_of == module_name}:
            weights += [weight for name, weight in self.named_parameters() if name.partition(".")[0] in added]
        return weights

    def experts(self) -> dict[str, Experts]:
        modules = self.layers.named_modules(prefix="layers")
        return {name: module for name, module in modules if isinstance(module, Experts)}

    def hidden_matrices(self) -> set[str]:
        """The weights for optimizers such as Muon: those of the blocks' linear layers and experts, but not routers."""
        modules = self.layers.named_modules(prefix="layers")
        names = {f"{name}.weight" for name, module in modules if isinstance(module, nn.Linear)}
        for prefix, experts in self.experts().items():
            names.update(name for name, _ in experts.named_parameters(prefix))
        return names

    def matmul_weights(self, layer: int) -> dict[str, Tensor]:
        """A block's linear and router weights, keyed by the names for per_op_sac_force_recompute_mm_shapes_by_fqns."""
        weights: dict[str, Tensor] = {}
        for name, module in self.layers[str(layer)].named_modules():
            if isinstance(module, nn.Linear):
                weights[name] = module.weight
            elif isinstance(module, Router):
                weights[f"{name}.gate"] = module.weight  # upstream's configs call it router.gate
        return weights

    def custom_matmuls(self) -> list[str]:
        """Describes the blocks' matmuls that are not `nn.Linear` modules, and so are not converted to float8."""
        return ["the experts and their routers"] if self.experts() else []

    @property
    def has_graph_breaks(self) -> bool:
        """Whether torch.compile cannot capture some block as one graph. It is the same on all pipeline stages."""
        return self.shape.experts_in_a_layer > 0

    def compile_kernels(self, compiler: Callable[[Any], Any]) -> None:
        """Compiles the kernels that run between a block's graphs. `compiler` treats the row count as dynamic."""
        for experts in self.experts().values():
            experts.compile_kernels(compiler)

    def device_warnings(self, device: torch.device) -> Iterator[str]:
        """Warnings about kernels that this model needs for speed and that the device lacks."""
        if self.shape.experts_in_a_layer and device.type == "cuda" and not has_grouped_gemm(device, self.compute_dtype):
            dtype = str(self.compute_dtype).removeprefix("torch.")
            yield (
                f"PyTorch has no grouped GEMM for {dtype} on {device_name(device)}: it needs bfloat16 and an H100 or "
                "B200. The experts run one after another, with a host sync for each matmul, which is much slower."
            )

    # Weights and buffers.

    def tie_weights(self) -> None:
        if self.shape.tie_embeddings and self.tok_embeddings is not None and self.output is not None:
            self.output.weight = self.tok_embeddings.weight

    def named_weights(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Like `named_parameters`, but a tied weight has the embedding's name on every pipeline stage."""
        for name, weight in self.named_parameters():
            is_tied = self.shape.tie_embeddings and name == OUTPUT_WEIGHT
            yield EMBEDDING_WEIGHT if is_tied else name, weight

    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.parameters())

    def saved_buffers(self) -> dict[str, Tensor]:
        """The persistent buffers, which checkpoints include."""
        buffers = dict(self.named_buffers())
        if not buffers:
            return {}
        return {name: buffers[name] for name in self.state_dict() if name in buffers}

    def saved_sizes(self) -> dict[str, torch.Size]:
        """The size of each of the model's tensors in a checkpoint."""
        return {name: tensor.shape for name, tensor in (*self.named_weights(), *self.saved_buffers().items())}

    def materialize(self, device: torch.device, seed: int | None, buffer_device: torch.device | None = None) -> None:
        """Moves the model off the meta device, and initializes it.

        Without a seed, only the non-persistent buffers are initialized, and the caller loads the rest. With CPU
        offload, `buffer_device` is the compute device, because FSDP does not move buffers there.
        """
        self.to_empty(device=device)
        self.tie_weights()  # to_empty unties plain tensors
        for module in self.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(buffer_device or device))
        persistent = self.saved_buffers()
        for name, buffer in self.named_buffers():
            if name not in persistent and isinstance(self.initial_value(name), Normal):
                raise UserError(
                    f"The buffer {name} is initialized at random, so resuming needs it in the checkpoint: "
                    "make it persistent."
                )
            if name not in persistent or seed is not None:
                self.initialize_tensor(name, buffer, seed or 0)
        if seed is not None:
            for name, weight in self.named_weights():
                self.initialize_tensor(name, weight, seed)

    def initialize_tensor(self, name: str, tensor: Tensor, seed: int) -> None:
        """Fills this rank's shard of a weight or buffer with its initial value."""
        value: InitialValue | None = self.initial_value(name)
        if value is None:  # a subclass's method ended without a return statement
            raise self._no_initial_value(name)
        if name in self.mup_scalings:
            value = self.mup_scalings[name].initial_value(value)
        initialize(tensor, name, value, seed)

    def _no_initial_value(self, name: str) -> UserError:
        method = "block_init(layer, name)" if name.startswith("layers.") else "initial_value(name)"
        return UserError(f"{name} has no initial value. Return one from {type(self).__name__}.{method}.")
