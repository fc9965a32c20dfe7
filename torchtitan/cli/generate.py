"""Print a prompt and a model's continuation of it. With --chat, print the model's answer to the prompt."""

import itertools
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout

from torchtitan.cli.arguments import Parser, number
from torchtitan.distributed.failures import explain_out_of_memory
from torchtitan.errors import UserError
from torchtitan.utils.files import is_unicode
from torchtitan.utils.log import log_to_console, printable
from torchtitan.utils.plugins import import_custom

_OUT_OF_MEMORY_ADVICE = (
    "`generate` holds the whole model on one device, at 2 bytes a parameter with --dtype bfloat16 and 4 with float32. "
    'CUDA_VISIBLE_DEVICES="" runs it on the CPU. For a larger model, use `torchtitan export` and an inference engine.'
)


def main(arguments: Sequence[str]) -> int:
    parser = Parser("generate", __doc__)
    parser.add_argument("folder", help="a step folder or its URL, a Hugging Face folder, or a hub name")
    parser.option("prompt", required=True)
    parser.option("chat", action="store_true", help="apply the chat template, with the prompt as the user message")
    parser.option("ema", action="store_true", help="use the checkpoint's EMA instead of its weights")
    parser.option("max_new_tokens", type=number(int, 0), default=100, help="default: 100")
    parser.option("temperature", type=number(float, 0), default=0.8, help="0 is greedy (default: 0.8)")
    parser.option("top_k", type=number(int, 0), default=0, help="sample from the top k tokens (default: all)")
    parser.option("top_p", type=number(float, 1e-9, 1), default=1.0, help="nucleus sampling's probability mass")
    parser.option("seed", type=number(int, 0), default=0)
    parser.option("dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on a GPU that has it, else float32")
    parser.option("custom_import", default="", help="the module that registers the model, if it is your own")
    options = parser.parse_args(arguments)
    import_custom(options.custom_import)
    if not is_unicode(options.prompt):
        raise UserError("The prompt is not valid UTF-8.")
    with explain_out_of_memory(_OUT_OF_MEMORY_ADVICE):
        with redirect_stdout(sys.stderr):  # stdout is for the text, so the log goes to stderr
            log_to_console()
            texts = _start_generating(options)
        for text in texts:
            print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
        print(flush=True)
    return 0


def _start_generating(options: Namespace) -> Iterator[str]:
    """Loads the model, and returns an iterator that generates the text to print."""
    import torch

    from torchtitan.checkpoint.assets import chat_template_for
    from torchtitan.distributed.device import emulates_bfloat16, select_device
    from torchtitan.distributed.ranks import Ranks
    from torchtitan.hf.base_model import saved_stop_ids
    from torchtitan.models.generation import Sampling, generate
    from torchtitan.tools.saved_model import load_model, resolve_saved_model

    run = resolve_saved_model(options.folder, ema=options.ema)
    # Unlike training, this allows a tokenizer with more tokens than the model has, if the prompt avoids them.
    tokenizer = run.configured_tokenizer
    if tokenizer is None:
        raise UserError(f"{options.folder} has no tokenizer, so the prompt cannot be encoded.")
    template = chat_template_for(run.model, tokenizer, run.start) if options.chat else None
    if options.chat and template is None:
        raise UserError(f"{options.folder} has no chat template. Leave out --chat.")
    prompt = (template or tokenizer).encode_prompt(options.prompt)
    if max(prompt) >= run.shape.vocab_size:
        raise UserError(f"The tokenizer in {options.folder} has more tokens than the model's {run.shape.vocab_size}.")

    device = select_device(Ranks())
    default_dtype = "bfloat16" if device.type == "cuda" and not emulates_bfloat16(device) else "float32"
    model = load_model(run, device, getattr(torch, options.dtype or default_dtype))
    sampling = Sampling(options.temperature, options.top_k, options.top_p, options.seed)
    tokens = itertools.islice(generate(model, prompt, sampling, tokenizer.token_ids()), options.max_new_tokens)
    stop_ids = saved_stop_ids(run.start)
    if template:
        return template.stream_answer(prompt, tokens, stop_ids)
    return itertools.chain([options.prompt], tokenizer.stream_text(prompt, tokens, stop_ids))
