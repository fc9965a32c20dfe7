"""float8 matmuls for the blocks' linear layers, through torchao."""

from dataclasses import replace

import torch
from torch import nn

from torchtitan._compat.compiler import keep_precision_casts
from torchtitan.config.schema import Config
from torchtitan.errors import UserError
from torchtitan.models.decoder import Decoder
from torchtitan.models.layers import Linear
from torchtitan.utils.log import logger


def apply_float8(model: Decoder, config: Config, device: torch.device) -> None:
    options = config.quantize.linear.float8
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError:
        raise UserError('float8 needs torchao. In the checkout, run: pip install ".[float8]"') from None
    has_hardware = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
    is_dry_run = config.comm.mode == "fake_backend"
    if not (has_hardware or options.emulate or is_dry_run):
        raise UserError("float8 needs an H100-class GPU. To try it here, add --quantize.linear.float8.emulate.")
    if options.enable_fsdp_float8_all_gather or options.precompute_float8_dynamic_scale_for_fsdp:
        logger.warning("FSDP gathers weights in the compute dtype, not in float8; they are cast after the gather.")

    multiple = 16 * config.parallelism.tensor_parallel_degree  # float8 GEMMs need each shard's sizes to divide by 16
    converted = []

    def should_convert(module: nn.Module, name: str) -> bool:
        # The head is never converted, because its matmul happens inside the chunked loss.
        if not name.startswith("layers.") or any(pattern in name for pattern in options.filter_fqns):
            return False
        if not isinstance(module, nn.Linear) or module.in_features % multiple or module.out_features % multiple:
            return False
        has_own_weights = any(leaf not in ("weight", "bias") for leaf, _ in module.named_parameters())
        if has_own_weights or type(module).forward not in (nn.Linear.forward, Linear.forward):
            raise UserError(
                f"float8 would replace {name}, and so lose {type(module).__name__}'s own forward or weights. "
                "Add it to quantize.linear.float8.filter_fqns."
            )
        converted.append(name)
        return True

    recipe_name = options.recipe_name or "tensorwise"
    if recipe_name.startswith("rowwise") and config.compile.compiles("model"):
        keep_precision_casts()  # otherwise, fused with RMSNorm, the loss can stall and then become NaN (pytorch#150859)
    recipe = replace(Float8LinearConfig.from_recipe_name(recipe_name), emulate=options.emulate or not has_hardware)
    convert_to_float8_training(model, module_filter_fn=should_convert, config=recipe)
    if not converted:
        raise UserError(f"float8 found no linear layer outside filter_fqns whose sizes are multiples of {multiple}.")
    for description in model.custom_matmuls():
        logger.warning(f"float8 leaves {description} in the compute dtype.")
    logger.info(f"float8: {len(converted)} linear layers, those whose sizes are multiples of {multiple}")
