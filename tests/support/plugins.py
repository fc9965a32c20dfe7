"""Three of the examples at once, and a Llama whose blocks add a term to the loss."""

from torch import nn

from examples import focal_loss, inverse_sqrt, largest_gradient  # noqa: F401
from torchtitan import add_loss, register_model
from torchtitan.models.transformer import Llama


class Penalized(Llama):
    loss_term_names = ("size",)

    def make_block(self) -> nn.Module:
        class Block(type(super().make_block())):
            def forward(self, *inputs):
                x = super().forward(*inputs)
                return add_loss(x, "size", x.square().mean(-1), 0.5)

        block = super().make_block()
        block.__class__ = Block
        return block


register_model("penalized", Penalized, {"debugmodel": {"dim": 64, "n_layers": 2, "n_heads": 4}})
