"""Print a prompt and a model's continuation of it, or with --chat its answer."""

import itertools
import sys
from argparse import Namespace
from collections.abc import Sequence

from torchtitan.cli.arguments import Parser, number
from torchtitan.distributed.out_of_memory import explaining_out_of_memory
from torchtitan.errors import UserError
from torchtitan.utils.extensions import import_custom
from torchtitan.utils.files import is_unicode
from torchtitan.utils.hub import local_folder
from torchtitan.utils.log import printable

_ADVICE = (
    "`generate` holds the whole model on one device, at 2 bytes a parameter with --dtype bfloat16 and 4 with float32. "
    'CUDA_VISIBLE_DEVICES="" runs it on the CPU. For a larger model, use `torchtitan export` and an inference engine.'
)


def main(arguments: Sequence[str]) -> int:
    parser = Parser("generate", __doc__)
    parser.add_argument("folder", help="a step folder, a Hugging Face folder, or a hub name")
    parser.option("prompt", required=True)
    parser.option("chat", action="store_true", help="send the prompt as a user's turn, and print only the answer")
    parser.option("max_new_tokens", type=number(int, 0), default=100, help="default: 100")
    parser.option("temperature", type=number(float, 0), default=0.8, help="0 is greedy (default: 0.8)")
    parser.option("top_k", type=number(int, 0), default=0, help="draw from this many tokens (default: all)")
    parser.option("top_p", type=number(float, 1e-9, 1), default=1.0, help="draw from this much probability")
    parser.option("seed", type=number(int, 0), default=0)
    parser.option("dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on a GPU that has it, else float32")
    parser.option("custom_import", default="", help="the module that registers the model, if it is your own")
    options = parser.parse_args(arguments)
    import_custom(options.custom_import)
    if not is_unicode(options.prompt):
        raise UserError("The prompt is not valid UTF-8.")
    with explaining_out_of_memory(_ADVICE):
        _generate(options)
    return 0


def _generate(options: Namespace) -> None:
    import torch

    from torchtitan.checkpoint.standalone import load_model
    from torchtitan.distributed.device import claim_device, emulates_bfloat16
    from torchtitan.distributed.ranks import Ranks
    from torchtitan.hf.base_model import chat_template_in, stop_ids_in
    from torchtitan.hf.importing import HUB_FILES
    from torchtitan.models.generation import Sampling, generate

    folder = local_folder(options.folder, "FOLDER", HUB_FILES)
    device = claim_device(Ranks())
    usual_dtype = "bfloat16" if device.type == "cuda" and not emulates_bfloat16(device) else "float32"
    model, tokenizer = load_model(str(folder), device, getattr(torch, options.dtype or usual_dtype))
    if tokenizer is None:
        raise UserError(f"{options.folder} has no tokenizer, so text cannot be turned into its tokens.")
    template = chat_template_in(folder, tokenizer) if options.chat else None
    prompt = (template or tokenizer).encode_prompt(options.prompt)
    if max(prompt) >= model.shape.vocab_size:
        raise UserError(f"The tokenizer in {options.folder} has more tokens than the model's {model.shape.vocab_size}.")
    sampling = Sampling(options.temperature, options.top_k, options.top_p, options.seed)
    tokens = itertools.islice(generate(model, prompt, sampling, tokenizer.token_ids()), options.max_new_tokens)
    stream = template.stream_answer if template else tokenizer.stream_text
    for text in itertools.chain(
        [] if template else [options.prompt], stream(prompt, tokens, stop_ids_in(folder)), "\n"
    ):
        print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
