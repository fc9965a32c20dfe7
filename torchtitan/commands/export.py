"""Write a Hugging Face model folder from a checkpoint."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torchtitan.commands.arguments import Parser, number
from torchtitan.errors import JobError, UserError
from torchtitan.log import log_to_console, logger


def main(arguments: Sequence[str]) -> int:
    parser = Parser("export", __doc__)
    parser.add_argument("step_folder", type=Path, help="such as outputs/checkpoint/step-100")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.option("dtype", choices=["float32", "bfloat16", "float16"], help="default: checkpoint.export_dtype")
    parser.option("shard_gb", type=number(float, 1e-9), default=4.0, help="the size of a file (default: 4)")
    options = parser.parse_args(arguments)
    log_to_console()

    from torchtitan.checkpoint.hf_export import export_model
    from torchtitan.checkpoint.standalone import open_step
    from torchtitan.models.shape import Shape

    out = options.out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{options.out} is not empty, and nothing is overwritten. Name a new folder.")
    manifest, tokenizer = open_step(options.step_folder)
    if manifest.run.architecture != "llama3":
        raise UserError(f"Only a Llama can be exported, not {manifest.run.architecture}.")
    shape, seq_len = Shape(**manifest.run.shape), manifest.config["training"]["seq_len"]
    dtype = options.dtype or manifest.config["checkpoint"]["export_dtype"]
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out) as draft:
            export_model(options.step_folder, Path(draft), shape, tokenizer, seq_len, dtype, options.shard_gb * 1e9)
            # The config goes last, so that a folder that opens is whole.
            for path in sorted(Path(draft).iterdir(), key=lambda path: path.name == "config.json"):
                shutil.move(path, out)
    except OSError as error:
        raise JobError(f"Could not write {options.out}: {error}") from None
    logger.info(f"Wrote {options.out} in {dtype}{'' if tokenizer else ', without a tokenizer: the run had none'}")
    return 0
